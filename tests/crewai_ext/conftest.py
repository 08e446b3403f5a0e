import pytest

from support.idle_time import watch  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def the_sdk_is_loaded():
    """Or the first model call spends its short budget on imports."""
    import openai.resources  # noqa: F401


@pytest.fixture(autouse=True)
def crewai_keeps_its_files_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path / "crewai"))
    monkeypatch.setenv("ANONYMIZED_TELEMETRY", "false")  # ChromaDB's, in the first releases


def pytest_itemcollected(item):
    """CrewAI warns of its own deprecated fields as it reads them, and of these tests' closures."""
    item.add_marker(pytest.mark.filterwarnings("ignore::DeprecationWarning:crewai"))
    item.add_marker(pytest.mark.filterwarnings("ignore:.*callbacks? cannot be .*checkpoint"))
    # A signal can't end a test that hangs: CrewAI joins the stuck thread as the error passes.
    item.add_marker(pytest.mark.timeout(method="thread"))
