"""The APIs that the gateway carries."""

from types import MappingProxyType

from kvfence.protocol.api import Api
from kvfence.protocol.chat import Chat
from kvfence.protocol.completions import Completions
from kvfence.protocol.embeddings import Embeddings
from kvfence.protocol.messages import CountTokens, Messages
from kvfence.protocol.responses import Responses
from kvfence.protocol.scoring import Rerank, Score
from kvfence.protocol.tokenizing import Detokenize, Tokenize

_ALL: tuple[Api, ...] = (
    *(Chat(), Completions(), Embeddings(), Responses(), Messages(), CountTokens(), Tokenize(), Detokenize()),
    *map(Rerank, ["/v1/rerank", "/v2/rerank", "/rerank"]),
    *map(Score, ["/v1/score", "/score"]),
)
APIS = MappingProxyType({api.route: api for api in _ALL})
