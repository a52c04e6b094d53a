"""Where an engine may be made to fetch media from."""

import re
from collections.abc import Sequence

from kvfence.errors import BadRequestError
from kvfence.policy.patterns import matches_any
from kvfence.protocol.reading import Media

# Stricter than any URL parser, so that the engine's cannot read another host out of it.
_PLAIN_URL = re.compile(r"https?://([a-z0-9.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?(?:[/?]|\Z)", re.IGNORECASE | re.ASCII)


def require_allowed_hosts(media: Sequence[Media], hosts: Sequence[str]) -> None:
    for item in media:
        if not item.fetched:
            continue
        url = _PLAIN_URL.match(item.source.read())
        if not (url and matches_any(url[1].lower().strip("[]"), hosts)):
            path = item.source.path
            message = f"'{path}' is not on a host in this tenant's media_hosts. Send the media as a data: URL."
            raise BadRequestError("media_host_refused", message, path)
