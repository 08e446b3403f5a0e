import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from stallwatch.engine import health
from stallwatch.model import guard
from support import OFFLINE, Clock
from support.idle_time import WatchedOnceQuiet, settle
from support.model_server import ModelServer

os.environ.update(OFFLINE)
for name in [name for name in os.environ if name.startswith(("STALLWATCH_", "NOTIFLY_"))]:
    del os.environ[name]

# A background job starts with Ctrl-C ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def each_worker_has_its_own_files(tmp_path_factory):
    """CrewAI's databases and their locks, and the local store."""
    for name in ("XDG_DATA_HOME", "XDG_STATE_HOME"):
        os.environ[name] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module", autouse=True)
def collections_are_short():
    """Going through the frameworks' modules would hold every thread up for longer than a limit."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def watch():
    """`watch(stall_after=0.3)` makes a watchdog on the real clock that records its incidents."""
    made = []

    def make(**options):
        made.append(WatchedOnceQuiet(**options))
        return made[-1]

    yield make
    for watchdog in made:
        watchdog.close()


@pytest.fixture
def simulate(watch):
    """Like `watch`, on a clock that moves only with `watchdog.advance(seconds)`."""
    return lambda **options: watch(clock=Clock(), **options)


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server


@pytest.fixture(autouse=True)
def threads_that_earlier_tests_abandoned_are_no_ill_health(monkeypatch):
    monkeypatch.setattr(health, "MAX_ABANDONED", health.MAX_ABANDONED + health.abandoned_count())


@pytest.fixture(autouse=True)
def no_fault_is_swallowed(request, monkeypatch):
    """stallwatch logs its own faults and carries on, which would hide them from a test."""
    faults, described = [], guard.described
    monkeypatch.setattr(guard, "described", lambda error: faults.append(error) or described(error))
    guard._said.clear()
    yield
    settle(patience=2)  # so that what a test has set off doesn't land in the next
    if faults and request.node.get_closest_marker("faults") is None:
        raise faults[0]
