from tests.support.gateway import eventually


async def outlast_a_lease(gateway, monkeypatch):
    """Moves the clock past a lease's life, in steps that each wait for a renewal of the one request in flight."""
    store, renewed_at = gateway.app._store, set()
    renew = store.renew

    async def noting(*arguments):
        began = gateway.clock.skipped
        await renew(*arguments)
        renewed_at.add(began)

    monkeypatch.setattr(store, "renew", noting)
    for _ in range(5):
        gateway.clock.skipped += 4
        await eventually(lambda: gateway.clock.skipped in renewed_at)
