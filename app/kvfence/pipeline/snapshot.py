"""Everything that is built from one version of the policy. A request keeps the snapshot that it began with."""

from kvfence.policy.models import Policy
from kvfence.sanitize.sanitizer import Sanitizer
from kvfence.tenancy.directory import Directory
from kvfence.tenancy.keys import Keyring
from kvfence.tenancy.tenant import Tenant
from kvfence.upstream.routing import Router, Upstream


class Snapshot:
    def __init__(self, policy: Policy, keyring: Keyring) -> None:
        self.policy = policy
        self.fingerprint = policy.fingerprint
        self.directory = Directory(policy, keyring)
        self.router = Router(policy)

    def sanitizer(self, tenant: Tenant, upstream: Upstream) -> Sanitizer:
        return Sanitizer(tenant.sanitize_policy.max_prompt_chars)
