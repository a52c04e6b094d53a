"""Everything that is built from one version of the policy. A request keeps the snapshot that it began with."""

from kvfence.policy.models import Policy
from kvfence.policy.rulebook import Rulebook
from kvfence.tenancy.directory import Directory
from kvfence.tenancy.keys import Keyring
from kvfence.upstream.routing import Router
from kvfence.upstream.vocabularies import Vocabularies


class Snapshot:
    def __init__(self, policy: Policy, keyring: Keyring, vocabularies: Vocabularies) -> None:
        self.policy = policy
        self.fingerprint = policy.fingerprint
        self.directory = Directory(policy, keyring)
        self.router = Router(policy, vocabularies)
        self.rulebook = Rulebook(policy)
