"""Everything that is built from one version of the policy. A request keeps the snapshot that it began with."""

from dataclasses import dataclass

from kvfence.auth.directory import TenantDirectory
from kvfence.auth.jwks import KeySets
from kvfence.auth.keys import Keyring
from kvfence.policy.models import Policy
from kvfence.policy.sanitizers import SanitizerFactory
from kvfence.semantic.loading import ModelLoader
from kvfence.semantic.models import SemanticModels
from kvfence.settings import Settings
from kvfence.upstream.routing import Router
from kvfence.upstream.vocabularies import Vocabularies


@dataclass(frozen=True, slots=True)
class PolicySnapshot:
    policy: Policy
    fingerprint: str
    directory: TenantDirectory
    router: Router
    sanitizers: SanitizerFactory
    semantic: SemanticModels | None


class SnapshotBuilder:
    """Holds what is too slow to load again at each reload. Raises `ConfigError` for a policy that cannot be used."""

    def __init__(self, settings: Settings) -> None:
        self.keyring = Keyring(settings.secret.get_secret_value())
        self._vocabularies = Vocabularies()
        self._key_sets = KeySets()
        self._models = ModelLoader()

    def __call__(self, policy: Policy) -> PolicySnapshot:
        router = Router(policy, self._vocabularies)
        return PolicySnapshot(
            policy=policy,
            fingerprint=policy.fingerprint,
            directory=TenantDirectory(policy, self.keyring, self._key_sets),
            router=router,
            sanitizers=SanitizerFactory(policy),
            semantic=self._models.of(policy, router),
        )
