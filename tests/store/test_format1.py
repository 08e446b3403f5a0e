"""What 0.1.0 has stored still opens whole. The files in `format1` were written by that release."""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from stallwatch.cli import main

FILES = Path(__file__).with_name("format1")


def command(*words):
    done = CliRunner().invoke(main, words)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.fixture
def old_store(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db, db:
        db.executescript((FILES / "store.sql").read_text())
        db.execute("UPDATE sw1_leases SET seen = ?, expires = ?", (time.time(), time.time() + 999))
    return f"sqlite://{tmp_path}/old.db"


def test_an_old_store_shows_its_runs_and_takes_what_is_learned(old_store, simulate, caplog):
    with simulate(store=old_store, silent_after="auto") as dog, dog.run("new"):
        pass
    shown = json.loads(command("top", "--json", "--store", old_store))
    assert [run["id"] for run in shown["runs"]] == ["order-17"]
    assert "db36c55c5166" in json.dumps(shown)
    assert "new" in command("limits", "--store", old_store)
    assert command("health", "--store", old_store).startswith("healthy")
    assert "damaged" not in caplog.text


def test_an_old_incident_log_is_reported_whole():
    shown = command("report", str(FILES / "incidents.jsonl"))
    assert shown.count('Stalled: "review" has made no progress') == 2
    assert "waits on critic, but critic has no open step" in shown
    assert "skipped" not in shown.lower()
