import contextlib

import pytest
from hypothesis import HealthCheck, settings

import ndengine as mx

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def settled_engine():
    """Keep one test's unfinished or failed work from reaching the next."""
    yield
    with contextlib.suppress(mx.MXNetError):
        mx.engine.wait_for_all()
