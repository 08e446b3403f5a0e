import pytest

from support.idle_time import watch  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def the_sdk_is_loaded():
    """Or the first model call spends its short budget on imports."""
    import openai.resources  # noqa: F401
