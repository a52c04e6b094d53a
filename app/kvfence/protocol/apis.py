"""The APIs that the gateway carries."""

from types import MappingProxyType

from kvfence.protocol.chat import Chat
from kvfence.protocol.completions import Completions
from kvfence.protocol.embeddings import Embeddings
from kvfence.protocol.messages import CountTokens, Messages
from kvfence.protocol.responses import Responses

APIS = MappingProxyType(
    {api.route: api for api in (Chat(), Completions(), Embeddings(), Responses(), Messages(), CountTokens())}
)
