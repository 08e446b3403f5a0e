from contextlib import closing

import pytest

from stallwatch.store.urls import open_store
from support.stores import fleet, place  # noqa: F401


@pytest.fixture
def store(place):  # noqa: F811
    with closing(open_store(place.url)) as opened:
        yield opened
