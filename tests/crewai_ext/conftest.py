import pytest
from crewai.events import crewai_event_bus

from support.idle_time import watch  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def the_sdk_is_loaded():
    """Or the first model call spends its short budget on imports."""
    import openai.resources  # noqa: F401


@pytest.fixture(autouse=True)
def crewai_keeps_its_files_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path / "crewai"))
    monkeypatch.setenv("ANONYMIZED_TELEMETRY", "false")  # ChromaDB's, in the first releases


@pytest.fixture(autouse=True)
def crewai_forgets_earlier_agents():
    """It keeps those that ran outside a kickoff, and would put them in the next checkpoint."""
    crewai_event_bus.reset_runtime_state()


def pytest_itemcollected(item):
    """CrewAI warns of its own deprecated fields as it reads them, and of these tests' closures."""
    item.add_marker(pytest.mark.filterwarnings("ignore::DeprecationWarning:crewai"))
    item.add_marker(pytest.mark.filterwarnings("ignore:.*callbacks? cannot be .*checkpoint"))
    # A signal can't end a test that hangs: CrewAI joins the stuck thread as the error passes.
    item.add_marker(pytest.mark.timeout(method="thread"))
