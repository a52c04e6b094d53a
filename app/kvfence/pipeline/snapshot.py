"""Everything that is built from one version of the policy. A request keeps the snapshot that it began with."""

from dataclasses import dataclass

from kvfence.cache.semantic.models import ModelLoader, Models
from kvfence.policy.models import Policy
from kvfence.policy.rulebook import Rulebook
from kvfence.settings import Settings
from kvfence.tenancy.directory import Directory
from kvfence.tenancy.jwks import KeySets
from kvfence.tenancy.keys import Keyring
from kvfence.upstream.routing import Router
from kvfence.upstream.vocabularies import Vocabularies


@dataclass(frozen=True, slots=True)
class Snapshot:
    policy: Policy
    fingerprint: str
    directory: Directory
    router: Router
    rulebook: Rulebook
    semantic: Models | None


class SnapshotBuilder:
    """Holds what is too slow to load again at each reload. Raises `ConfigError` for a policy that cannot be used."""

    def __init__(self, settings: Settings) -> None:
        self.keyring = Keyring(settings.secret.get_secret_value())
        self._vocabularies = Vocabularies()
        self._key_sets = KeySets()
        self._models = ModelLoader()

    def __call__(self, policy: Policy) -> Snapshot:
        router = Router(policy, self._vocabularies)
        return Snapshot(
            policy=policy,
            fingerprint=policy.fingerprint,
            directory=Directory(policy, self.keyring, self._key_sets),
            router=router,
            rulebook=Rulebook(policy),
            semantic=self._models.of(policy, router),
        )
