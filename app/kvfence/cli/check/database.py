"""Checks that the database answers. It changes nothing: a gateway migrates it when it starts."""

from sqlalchemy import func, inspect, select

from kvfence.cli.check.result import CheckResult
from kvfence.errors import ConfigError, DatabaseUnavailableError
from kvfence.policy.models import Policy
from kvfence.registry.database import Database
from kvfence.registry.schema import TENANTS


def check_database(url: str, policy: Policy) -> CheckResult:
    database = Database(url)
    try:
        with database.reading() as connection:
            if not inspect(connection).has_table(TENANTS.name):
                return CheckResult("database", "ok", "It answers. The gateway will create its tables.")
            by_plan = select(TENANTS.c.plan, func.count()).where(~TENANTS.c.removed).group_by(TENANTS.c.plan)
            counts = {plan: count for plan, count in connection.execute(by_plan)}  # noqa: C416
    except (ConfigError, DatabaseUnavailableError) as error:
        fix = "Check KVFENCE_DATABASE_URL, and that the database is running."
        return CheckResult("database", "fault", f"It cannot be used ({database.cause or error}).", fix)
    finally:
        database.close()
    if missing := sorted(plan for plan in counts if plan and plan not in policy.plans):
        finding = f"It has tenants on plans that the policy lacks, and they get a 503: {', '.join(missing)}."
        return CheckResult(
            "database", "fault", finding, "Add the plans, or move the tenants with `kvfence tenant set`."
        )
    return CheckResult("database", "ok", f"Tenants: {sum(counts.values())}.")
