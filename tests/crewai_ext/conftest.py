import pytest


@pytest.fixture(autouse=True)
def crewai_keeps_its_files_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path / "crewai"))


def pytest_itemcollected(item):
    """CrewAI warns of its own deprecated fields each time that it reads them."""
    item.add_marker(pytest.mark.filterwarnings("ignore::DeprecationWarning:crewai"))
