"""The docs' samples, the examples and the demo all run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import run_program

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = [
    pytest.param(code, bool(title), id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (title, code) in enumerate(
        re.findall(r"^```python(.*?)\n(.*?)^```", page.read_text(), re.S | re.M)
    )
]


@pytest.mark.parametrize(("code", "is_fragment"), SAMPLES)
def test_a_sample_runs(tmp_path, code, is_fragment):
    if is_fragment:
        assert compile(code, "sample", "exec", flags=0x2000)  # top-level await is allowed
    else:
        done = run_program(tmp_path, code)
        assert done.returncode == 0, done.stderr
        assert "the program is not affected" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_langgraph_example_catches_its_hang(tmp_path):
    done = run_program(tmp_path, (ROOT / "examples" / "langgraph_graph.py").read_text())
    assert done.stdout.count("sunny") == 5
    assert done.incidents[-1]["actions"] == ["interrupted forecast", "retried forecast"]


@pytest.mark.parametrize("hidden", [[], ["langgraph", "crewai", "autogen_core"]])
def test_the_demo_catches_four_hangs_with_and_without_the_frameworks(hidden):
    start = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import stallwatch.__main__"
    done = subprocess.run([sys.executable, "-c", start, "demo"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("plain Python") == (4 if hidden else 0)
    titles = ("Stalled: ", "Resolved after", "Run stopped after")
    assert [done.stdout.count(title) for title in titles] == [3, 2, 2]
    assert "The payment is unconfirmed" in done.stdout
    assert "Deadlock: writer → critic → writer" in done.stdout
    assert "retried review" in done.stdout
    assert "127.0.0.1" in done.stdout
