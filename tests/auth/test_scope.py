from kvfence.auth.keys import Keyring
from kvfence.auth.scope import Scope
from kvfence.auth.tenant import Tenant
from kvfence.cache.seal import Entry, unseal
from kvfence.policy.models import CachePolicy, Policy

SECRET = "a secret that is only ever used in tests"


def scope(tenant="a", user=None, salts=(), secret=SECRET, **policy):
    return Scope(Tenant(tenant, Policy(cache_policy={"default": CachePolicy(**policy)}), Keyring(secret)), user, salts)


def test_shifting_a_boundary_between_inputs_gives_another_scope():
    scopes = [
        scope("a", "bc", ("", ""), scope="user"),
        scope("ab", "c", ("", ""), scope="user"),
        scope("a", "b", ("c", ""), scope="user"),
        scope("a", "b", ("", "c"), scope="user"),
        scope("a", "bc", ("", ""), scope="user", secret=SECRET + "!"),
    ]
    for derive in (lambda s: s.entry_id(b"x"), lambda s: s.engine_salt(b"g", 0), lambda s: s.sealing_key(b"g", "x")):
        assert len(set(map(derive, scopes))) == len(scopes)


def test_two_tenants_share_no_key_even_in_one_generation_and_period():
    """Whoever writes to Redis can give two tenants the same generation."""
    pair = [scope(tenant, ttl_seconds=10**8) for tenant in "ab"]
    assert len({one.namespace for one in pair}) == 2
    assert len({one.entry_id(b"x") for one in pair}) == 2
    assert len({one.sealing_key(b"g", "x") for one in pair}) == 2
    # A phase shifts the periods by up to 2**32 seconds, so these are spans that overlap.
    ours, theirs = ({one.engine_salt(b"g", period * 10**8) for period in range(100)} for one in pair)
    assert ours.isdisjoint(theirs)


def test_each_tenants_salt_turns_over_once_per_ttl_at_its_own_moment():
    def turnovers(tenant):
        salts = [scope(tenant, ttl_seconds=100).engine_salt(b"g", second) for second in range(301)]
        return [second for second in range(300) if salts[second] != salts[second + 1]]

    first, second, third = turnovers("a")
    assert second - first == third - second == 100
    assert turnovers("b")[0] != first


def test_an_entry_written_in_format_1_still_opens():
    """These bytes are what released gateways have in Redis. They must never need changing."""
    assert (scope().namespace, scope().entry_id(b"request")) == (
        "204a501af7d923478591b2c66a8d7b72",
        "2939f0031778f45a99c89ed43b15d10f3590ecd1",
    )
    sealed = bytes.fromhex("0100000000000f424015ea15dc53e7cec866ee805f212d8ea42bb8248f25db4ad27fcd1c711db7cfa662b9")
    assert unseal(scope().sealing_key(b"g", "id"), sealed) == Entry(b"{}", 1000.0, "req")
