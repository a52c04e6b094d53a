"""The demo's opening: one probe of the bare engine, and one through the gateway."""

from kvfence.probe import prefix, responses, terminal
from kvfence.probe.endpoint import ProbeError, Target
from kvfence.probe.plan import Plan

# With 30 trials a leak still reaches p < 1e-6 when two of them go the wrong way.
# The demo's engine spends no time on images or grammars, so their checks would show nothing.
_PLAN = Plan(trials=30, prompt_tokens=400, only=frozenset({*prefix.NAMES, *responses.MAX_REQUESTS}))


async def compare(bare: Target, fenced: Target) -> None:
    print("Can one tenant see what another sent? Probing the bare engine, then kvfence (--no-probe skips this).")
    print(f"Each probe sends {terminal.cost_of(_PLAN)}.", flush=True)
    targets = {"Bare engine": bare, "Through kvfence": fenced}
    try:
        reports = {name: await terminal.run_with_progress(target, _PLAN, name) for name, target in targets.items()}
    except ProbeError as error:
        print(f"The probe could not run: {error}")
    else:
        terminal.show_side_by_side(reports)
    print(flush=True)
