from importlib.util import find_spec

import pytest

from support.idle_time import watch  # noqa: F401
from support.scripts import skipping

# Classic AutoGen can't share an environment with its successor. `.ci/run` makes it one of its own.
collect_ignore_glob = [] if find_spec("autogen") else ["test_*.py"]


@pytest.fixture
def skip_ahead(watch):  # noqa: F811
    with skipping(watch) as make:
        yield make
