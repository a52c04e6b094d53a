"""The server's end of one TLS connection, with no I/O.

The event loop's own TLS hides a connection until its handshake is over, so that it can be neither counted nor shed. It
also lets any client make each of its connections hold over 500 KiB.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress

MAX_HANDSHAKE_BYTES = 32 * 2**10
# A memory BIO keeps the size of the most that it ever held, so data passes through in small pieces.
_PIECE_BYTES = 4 * 2**10
_MAX_RECORD_BYTES = 16 * 2**10
_SILENT_MEMORY = 16 * 2**10
_SESSION_MEMORY = 64 * 2**10
# OpenSSL makes room for a ClientHello by the length that it declares, which may be 128 KiB.
_HELLO_MEMORY = 256 * 2**10
# A flight this long holds the certificate, so it is not a request for another ClientHello.
_MIN_CERTIFICATE_FLIGHT_BYTES = 512


class TlsSession:
    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._handshake_bytes = 0
        self._is_established = False
        self.memory = _SILENT_MEMORY
        """The most that OpenSSL may be holding."""
        self.has_ended = False
        """The client has closed the session, or has broken it."""

    def decrypt(self, ciphertext: bytes | memoryview, send: Callable[[bytes], None]) -> bytes:
        """`send` takes what the session itself has to say, such as its part of the handshake."""
        records = []
        for start in range(0, len(ciphertext), _PIECE_BYTES):
            size = self._incoming.write(ciphertext[start : start + _PIECE_BYTES])
            try:
                if not (self._is_established or self.has_ended):
                    self._shake_hands(size)
                while not self.has_ended and (self._incoming.pending or self._ssl.pending()):
                    records.append(self._ssl.read(_MAX_RECORD_BYTES))
                    self.has_ended = not records[-1]
            except ssl.SSLWantReadError:
                self.has_ended = not self._is_established and self._handshake_bytes > MAX_HANDSHAKE_BYTES
            except ssl.SSLError:
                self.has_ended = True
        if self._outgoing.pending >= _MIN_CERTIFICATE_FLIGHT_BYTES:
            self.memory = _SESSION_MEMORY
        if self._outgoing.pending:
            send(self._outgoing.read())
        return b"".join(records)

    def encrypt(self, plaintext: bytes) -> bytes:
        records = []
        # A write fails before the handshake is over and after a fatal alert, when there is nobody to write to.
        with suppress(ssl.SSLError):
            for start in range(0, len(plaintext) if self._is_established else 0, _PIECE_BYTES):
                self._ssl.write(plaintext[start : start + _PIECE_BYTES])
                records.append(self._outgoing.read())
        return b"".join(records)

    def close(self) -> bytes:
        """Returns the close_notify alert. The client's own is not waited for."""
        with suppress(ssl.SSLError):
            if self._is_established:
                self._ssl.unwrap()
        return self._outgoing.read()

    def _shake_hands(self, received: int) -> None:
        if not self._handshake_bytes:
            self.memory = _HELLO_MEMORY
        self._handshake_bytes += received
        self._ssl.do_handshake()
        self._is_established = True
        self.memory = _SESSION_MEMORY
