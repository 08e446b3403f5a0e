from importlib.metadata import EntryPoint, version

import pytest
from click.testing import CliRunner

from stallwatch.cli import check, main
from stallwatch.cpython import executors
from stallwatch.model.settings import PARSERS
from stallwatch.stacks import selftest
from support import run_program
from support.alert_server import AlertServer


@pytest.fixture
def run(monkeypatch):
    """`check`, with no adapter but one whose framework is absent."""
    absent = EntryPoint("no_such_framework", "nowhere:install", "stallwatch.adapters")
    monkeypatch.setattr(check, "entry_points", lambda group: [absent] * (group == absent.group))
    return lambda *options, **env: CliRunner().invoke(main, ["check", *options], env=env)


def channels(server):
    return {
        "NOTIFLY_URL": f"{server.url}/secret",
        "NOTIFLY_TOKEN": "secret",
        "STALLWATCH_NOTIFY": f"json://me:secret@{server.address}",
        "STALLWATCH_PING_URL": f"{server.url}/secret",
    }


def test_settings_are_shown_with_their_source_and_no_secret(run):
    with AlertServer() as server:
        store = f"redis://:secret@{server.address}"
        result = run("--stall-after", "90s", "--store", store, **channels(server))
    assert (result.exit_code, server.requests) == (0, [])
    assert all(name in result.output for name in PARSERS)
    assert "1m 30s  (flag)" in result.output
    assert "***  (NOTIFLY_TOKEN)" in result.output
    assert "no_such_framework is not installed" in result.output
    assert "secret" not in result.output


@pytest.mark.parametrize(("answer", "status"), [(200, 0), (401, 1)])
def test_send_tries_each_channel_and_says_how_it_went(run, tmp_path, answer, status):
    log = tmp_path / "log.jsonl"
    with AlertServer() as server:
        server.otherwise = answer
        result = run("--send", "--incident-log", str(log), **channels(server))
    assert result.exit_code == status
    assert ["Test alert" in request.body for request in server.requests] == [True, True, False]
    assert "Test alert" in log.read_text()
    assert result.output.count("answered 401; check the token") == 3 * status
    assert "secret" not in result.output


def test_send_tries_the_store(run, tmp_path):
    assert "it answers" in run("--send", "--store", f"sqlite:///{tmp_path}/runs.db").output
    result = run("--send", "--store", f"unix://:secret@{tmp_path}/nobody.sock")
    assert (result.exit_code, "no answer" in result.output) == (1, True)
    assert "secret" not in result.output


def test_a_bad_variable_is_named(run):
    result = run(STALLWATCH_ON_STALL="panic")
    assert result.exit_code == 2
    assert "STALLWATCH_ON_STALL" in result.output


def test_the_real_frameworks_are_found_and_a_missing_hook_is_named(tmp_path):
    source = """
        import langgraph.pregel._retry
        del langgraph.pregel._retry._should_retry_on
        from stallwatch.cli import main
        main(["check"])
    """
    done = run_program(tmp_path, source)
    assert done.returncode == 1
    for framework in ("langgraph", "crewai", "autogen_core"):
        assert f"{framework} {version(framework)}\n" in done.stdout
    missing = [line.split()[1] for line in done.stdout.splitlines() if "MISSING" in line]
    assert missing == ["langgraph.pregel._retry:_should_retry_on"]
    assert "ok      langgraph.pregel.main:Pregel.stream" in done.stdout


def test_what_a_new_python_has_made_unreadable_is_shown(run, monkeypatch):
    monkeypatch.setattr(selftest, "PATIENCE", 0.5)
    monkeypatch.setattr(executors, "POOL_JOB", "concurrent.futures.thread.renamed")
    result = run()
    assert result.exit_code == 1
    assert "UNKNOWN which thread has a pool's job" in result.output
    assert "hangs are still reported" in result.output
