import pytest

from support.alert_server import AlertServer


@pytest.fixture
def server():
    with AlertServer() as server:
        yield server
