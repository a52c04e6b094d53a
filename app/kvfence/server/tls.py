"""The server's end of one TLS connection, with no I/O.

The event loop's own TLS hides a connection until its handshake is over, and gives each one 256 KiB to read into.
"""

import ssl
from collections.abc import Iterable
from contextlib import suppress

MAX_HANDSHAKE_BYTES = 32 * 2**10
# A memory BIO keeps the size of the most that it ever held, so data passes through in small pieces.
PIECE_BYTES = 4 * 2**10
_MAX_RECORD_BYTES = 16 * 2**10
_SESSION_MEMORY = 64 * 2**10
# OpenSSL makes room for a ClientHello by the length that it declares, which may be 128 KiB.
_HELLO_MEMORY = 256 * 2**10
# A flight this long holds the certificate, so it is not a request for another ClientHello.
_MIN_CERTIFICATE_FLIGHT_BYTES = 512


class TlsSession:
    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._handshake_bytes = 0
        self._is_past_hello = False
        self.is_established = False
        self.has_ended = False
        """The client has closed the session, or has broken it."""

    @property
    def memory(self) -> int:
        """The most that OpenSSL may be holding."""
        return _SESSION_MEMORY if self._is_past_hello else _HELLO_MEMORY

    def decrypt(self, ciphertext: bytes | bytearray) -> bytes:
        """Call `take_output` afterwards, for the handshake's replies."""
        self._incoming.write(ciphertext)
        records = []
        try:
            if not self.is_established:
                self._shake_hands(len(ciphertext))
            while not self.has_ended and (self._incoming.pending or self._ssl.pending()):
                records.append(self._ssl.read(_MAX_RECORD_BYTES))
                self.has_ended = not records[-1]
        except ssl.SSLWantReadError:
            self._is_past_hello |= self._outgoing.pending >= _MIN_CERTIFICATE_FLIGHT_BYTES
            self.has_ended = self._handshake_bytes > MAX_HANDSHAKE_BYTES
        except ssl.SSLError:
            self.has_ended = True
        return b"".join(records)

    def encrypt(self, parts: Iterable[bytes]) -> bytes:
        plaintext, records = memoryview(b"".join(parts)), []
        # A write fails before the handshake is over and after a fatal alert, when there is nobody to write to.
        with suppress(ssl.SSLError):
            for start in range(0, len(plaintext) if self.is_established else 0, PIECE_BYTES):
                self._ssl.write(plaintext[start : start + PIECE_BYTES])
                records.append(self._outgoing.read())
        return b"".join(records)

    def take_output(self) -> bytes:
        return self._outgoing.read()

    def close(self) -> bytes:
        """Returns the close_notify alert. The client's own is not waited for."""
        with suppress(ssl.SSLError):
            if self.is_established:
                self._ssl.unwrap()
        return self._outgoing.read()

    def _shake_hands(self, received: int) -> None:
        self._handshake_bytes += received
        self._ssl.do_handshake()
        self._handshake_bytes = 0
        self.is_established = self._is_past_hello = True
