"""Everything that is built from one version of the policy. A request keeps the snapshot that it began with."""

from dataclasses import dataclass, field

from kvfence.auth.directory import DirectoryBuilder, TenantDirectory
from kvfence.auth.keys import Keyring
from kvfence.auth.roster import Roster
from kvfence.auth.tenant import Tenant
from kvfence.pipeline.plan import TenantPlans
from kvfence.policy.models import Policy
from kvfence.policy.sanitizers import SanitizerFactory
from kvfence.semantic.loading import ModelLoader
from kvfence.semantic.models import SemanticModels
from kvfence.settings import Settings
from kvfence.upstream.commands import Commands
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
    plans: dict[str, TenantPlans] = field(default_factory=dict, init=False)
    """By subject. Each is compiled at its first use."""

    def plans_of(self, tenant: Tenant) -> TenantPlans:
        plans = self.plans.get(tenant.subject)
        if plans is None or plans.scope.tenant is not tenant:
            plans = self.plans[tenant.subject] = TenantPlans(tenant)
        return plans


class SnapshotBuilder:
    """Holds what is too slow to load again at each reload. Raises `ConfigError` for a policy that cannot be used."""

    def __init__(self, settings: Settings) -> None:
        self.keyring, self.roster = Keyring.of(settings), Roster()
        self._vocabularies, self._commands = Vocabularies(), Commands.of(settings)
        self._directory_of = DirectoryBuilder(self.keyring, self.roster)
        self._models = ModelLoader()

    def __call__(self, policy: Policy) -> PolicySnapshot:
        router = Router(policy, self._vocabularies, self._commands)
        return PolicySnapshot(
            policy=policy,
            fingerprint=policy.fingerprint,
            router=router,
            sanitizers=SanitizerFactory(policy),
            semantic=self._models.of(policy, router),
            directory=self._directory_of(policy),
        )
