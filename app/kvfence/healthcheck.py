"""A container's probe: `python -m kvfence.healthcheck /readyz`. It follows the gateway's port and TLS."""

import http.client
import os
import ssl
import sys


def answers(path: str) -> bool:
    port = int((os.environ.get("KVFENCE_LISTEN") or ":8080").rpartition(":")[2])
    gateway = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
    if os.environ.get("KVFENCE_TLS_CERT"):
        # The certificate does not name loopback, and the probe sends nothing secret.
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        gateway = http.client.HTTPSConnection("127.0.0.1", port, timeout=4, context=trusting)
    try:
        gateway.request("GET", path)
        return gateway.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


if __name__ == "__main__":
    sys.exit(not answers(sys.argv[1] if sys.argv[1:] else "/healthz"))
