"""The APIs that the gateway carries."""

from types import MappingProxyType

from kvfence.apis.base import Api
from kvfence.apis.chat.api import Chat
from kvfence.apis.completions import Completions
from kvfence.apis.embeddings import Embeddings
from kvfence.apis.messages.api import CountTokens, Messages
from kvfence.apis.responses.api import Responses
from kvfence.apis.scoring import Rerank, Score
from kvfence.apis.tokenizing import Detokenize, Tokenize

_ALL: tuple[Api, ...] = (
    *(Chat(), Completions(), Embeddings(), Responses(), Messages(), CountTokens(), Tokenize(), Detokenize()),
    *map(Rerank, ["/v1/rerank", "/v2/rerank", "/rerank"]),
    *map(Score, ["/v1/score", "/score"]),
)
APIS = MappingProxyType({api.route: api for api in _ALL})
