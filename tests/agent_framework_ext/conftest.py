from importlib.util import find_spec

import pytest

from support.idle_time import watch  # noqa: F401
from support.scripts import skipping

# `.ci/run` tests Agent Framework in an environment of its own.
collect_ignore_glob = [] if find_spec("agent_framework") else ["test_*.py"]


@pytest.fixture
def skip_ahead(watch):  # noqa: F811
    with skipping(watch) as make:
        yield make
