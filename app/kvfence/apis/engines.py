"""What is known of each inference engine: how it is fenced, and which of its fields must not cross the gateway."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from types import MappingProxyType

from kvfence.apis import own_fields
from kvfence.apis.own_fields import OwnFields


class Fence(StrEnum):
    SALT = "salt"
    """The engine hashes `cache_salt` into the first block."""
    MARKER = "marker"
    """A secret goes at the very start of the prompt, so that nothing after it can match another tenant's."""
    NO_CACHE = "no prompt caching"


class Hazard(StrEnum):
    """Why a request field is refused, in words for the client."""

    SALT = "it can replace or lose the tenant's cache salt"
    STATE = "it reaches state that other tenants' requests left in the engine"
    CODE = "it runs the client's code in the engine"
    PROMPT = "it replaces the prompt that the gateway checked"
    SECRET = "it shows what the gateway added to the request"
    SERVICE = "it changes how the engine serves other tenants"
    WEIGHTS = "it selects weights that the model allow list does not cover"
    INTERNALS = "it shows the engine's internals"


@dataclass(frozen=True)
class Engine:
    fence: Fence
    reuse_shown_by: str
    """What to tell an operator whose canary sees no reuse."""
    exceptions: Mapping[str, Fence] = field(default_factory=dict)
    refused: Mapping[Hazard, str] = field(default_factory=dict)
    """The request fields to refuse, separated by spaces."""
    stripped: str = ""
    """The reply fields to remove, separated by spaces."""
    own_fields: OwnFields = field(default_factory=dict)
    owners: str = ""
    """The `owned_by` values in this engine's model list, separated by spaces."""
    always_reports_on: str | None = None
    """A route that reports cached tokens even when the others do not."""
    salt_header: str | None = None
    """A header in which the engine also takes the salt, even on routes whose body has no field for one."""
    always_shares: bool = False
    """True if the prompt cache has no salt and no off switch, so a timing test that sees no reuse is only noise."""
    has_adapters: bool = False
    has_plugin: bool = False
    """True if kvfence's plugin can be installed in it."""
    takes_media_ids: bool = False
    hashes_image_files: bool = False
    """True if the engine identifies an image by its file's bytes, and not by its pixels."""
    routing_field: str | None = None
    """A field that keeps a tenant's requests near its cache, without promising isolation."""
    paid: bool = False

    def fence_for(self, route: str) -> Fence:
        return self.exceptions.get(route, self.fence)

    def reads(self, route: str, path: str, value: object) -> bool:
        """Whether this is one of the engine's own fields, and its value is not the default."""
        return self.own_fields.get(route, {}).get(path, value) != value


AUTO = "auto"
_OPENAI_HOST = "api.openai.com"
_AZURE_OPENAI_SUFFIXES = (
    *(".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com"),
    *(".openai.azure.us", ".openai.azure.cn"),
)
_OLLAMA_OWNER = "library"
_OLLAMA_NAME = re.compile(r"(?:[^/]+/)?(?P<namespace>[^/:]+)/[^/:]+:[^/:]+")
"""`[host/]namespace/model:tag`. Ollama always lists the tag."""
_NEVER_SHOWN = "this engine reports no cached tokens; test it with `kvfence probe`, or use dedicated_to"

ENGINES = MappingProxyType(
    {
        "vllm": Engine(
            Fence.SALT,
            "start vLLM with --enable-prompt-tokens-details, or let the gateway reach its /v1/responses",
            refused={
                Hazard.SALT: "use_beam_search",
                Hazard.STATE: "kv_transfer_params ec_transfer_params vllm_xargs request_id session_id",
                Hazard.CODE: "chat_template",
                Hazard.PROMPT: "prompt_embeds",
                Hazard.SERVICE: "priority logits_processors mm_processor_kwargs media_io_kwargs",
                Hazard.INTERNALS: "routed_experts_prompt_start mm_payload",
            },
            stripped="metrics kv_transfer_params ec_transfer_params routed_experts cache_salt",
            owners="vllm",
            always_reports_on="/v1/responses",
            has_adapters=True,
            has_plugin=True,
            takes_media_ids=True,
            hashes_image_files=True,
        ),
        "sglang": Engine(
            Fence.SALT,
            "start SGLang with --enable-cache-report",
            exceptions=dict.fromkeys(["/v1/embeddings", "/v1/rerank", "/v1/score"], Fence.MARKER),
            owners="sglang",
            own_fields=own_fields.SGLANG,
            always_reports_on="/v1/responses",
            has_adapters=True,
            refused={
                Hazard.SALT: "extra_key",
                Hazard.STATE: "rid session_id session_params bootstrap_host bootstrap_port bootstrap_room",
                Hazard.CODE: "custom_logit_processor",
                Hazard.PROMPT: "input_ids",
                Hazard.SERVICE: "priority custom_params routed_dp_rank data_parallel_rank",
                Hazard.WEIGHTS: "lora_path",
            },
            stripped="sglext metadata",
        ),
        # TensorRT-LLM rejects unknown fields, and only its chat route takes the salt.
        "trtllm": Engine(
            Fence.MARKER,
            "turn on enable_block_reuse in TensorRT-LLM's KV cache settings",
            exceptions={"/v1/chat/completions": Fence.SALT},
            refused={
                Hazard.STATE: "disaggregated_params",
                Hazard.PROMPT: "prompt_token_ids",
                Hazard.WEIGHTS: "lora_request",
            },
            stripped="disaggregated_params",
            owners="tensorrt_llm",
            own_fields=own_fields.TRTLLM,
        ),
        "dynamo": Engine(
            Fence.SALT,
            "have Dynamo's workers cache prefixes and report cached tokens",
            refused={Hazard.SALT: "nvext"},
            stripped="nvext",
            owners="nvidia",
            own_fields=own_fields.DYNAMO,
            salt_header="x-tenant-id",
        ),
        # A marker cannot precede tools in every template, and this engine can be told to reuse nothing.
        "llamacpp": Engine(
            Fence.NO_CACHE,
            "use a llama.cpp whose replies have usage.prompt_tokens_details",
            exceptions={"/v1/responses": Fence.MARKER, "/v1/messages": Fence.MARKER},
            refused={
                Hazard.STATE: "id_slot n_cache_reuse cache_prompt",
                Hazard.SECRET: "response_fields",
                Hazard.WEIGHTS: "lora",
                Hazard.INTERNALS: "return_progress timings_per_token",
            },
            stripped="timings prompt_progress __verbose",
            owners="llamacpp",
            own_fields=own_fields.LLAMACPP,
        ),
        "ollama": Engine(
            Fence.MARKER,
            _NEVER_SHOWN,
            refused={Hazard.SECRET: "_debug_render_only"},
            owners=_OLLAMA_OWNER,
            own_fields=own_fields.OLLAMA,
            always_shares=True,
        ),
        "openai": Engine(
            Fence.MARKER,
            "OpenAI does not promise to reuse a prompt; test it with `kvfence probe`",
            stripped="prompt_cache_key obfuscation",
            routing_field="prompt_cache_key",
            # `owners` is empty, since other gateways and engines list their models under OpenAI's names.
            paid=True,
        ),
        "generic": Engine(Fence.MARKER, "have the engine report cached tokens, or test it with `kvfence probe`"),
    }
)


def possible_engines(name: str) -> list[Engine]:
    """A `generic` engine may be any of the others, behind a proxy that hides which."""
    return list(ENGINES.values()) if name == "generic" else [ENGINES[name]]


def is_openai_host(host: str) -> bool:
    return host == _OPENAI_HOST or host.endswith(_AZURE_OPENAI_SUFFIXES)


def recognised(models: Sequence[Mapping[str, object]]) -> str:
    """Returns the engine that all the listed models name as their owner, or `generic` if there is no such engine."""
    owners = set(map(_owner, models))
    return next((name for name, engine in ENGINES.items() if owners and owners <= {*engine.owners.split()}), "generic")


def _owner(model: Mapping[str, object]) -> str:
    """Ollama gives a model's namespace as its owner, so such a model is counted with Ollama's official ones."""
    owner, name = str(model.get("owned_by")).lower(), _OLLAMA_NAME.fullmatch(str(model.get("id")).lower())
    return _OLLAMA_OWNER if name and name["namespace"] == owner else owner
