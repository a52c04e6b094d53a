from tests.support.patience import patient_with_redis  # noqa: F401
