"""`stallwatch run` on any command, and `STALLWATCH_AUTO` with no launcher."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest
from click.testing import CliRunner

import stallwatch
from stallwatch.cli import main
from stallwatch.launcher import frameworks, run
from stallwatch.model.settings import PARSERS
from support import PATIENCE, line_with, run_program, until

STALLWATCH = str(Path(sys.executable).with_name("stallwatch"))
AUTO = {"STALLWATCH_AUTO": "1"}
HEAVY = {"asyncio", "ssl", "socket", "concurrent.futures", "queue", "click", "wrapt", "httpx"}
MODULES = "import sys; names = list(sys.modules); import json; print(json.dumps(names))"
GRAPH = """
    import threading
    from langgraph.graph import START, StateGraph
    def fetch(state):
        threading.Event().wait()  # stuck
    StateGraph(dict).add_node(fetch).add_edge(START, "fetch").compile().invoke({})
"""
# A framework and its adapter, which cost nothing to import.
TOY = {
    "toy.py": "def work(): print('worked')",
    "toy_adapter.py": """
        import stallwatch, toy
        def install(): toy.work = stallwatch.watched(toy.work)
    """,
    "toy_adapter-1.dist-info/METADATA": "Name: toy-adapter\nVersion: 1",
    "toy_adapter-1.dist-info/entry_points.txt": "[stallwatch.adapters]\r\ntoy=toy_adapter:install",
}


@pytest.fixture
def launch(tmp_path):
    """Runs a command in a folder that has the toy framework and the given files."""
    scratch = tmp_path / "tmp"
    scratch.mkdir()

    def launch(*words, files=(), env=(), start=subprocess.run, **options):
        for name, text in {**TOY, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
            (tmp_path / name).chmod(0o755)
        variables = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": str(scratch),
            "XDG_STATE_HOME": str(tmp_path),
            **dict(env),
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return start(words, cwd=tmp_path, env=variables, **pipes, **options)

    yield launch
    until(lambda: not list(scratch.iterdir()))  # a launch leaves no file


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """That of an environment without stallwatch."""
    folder = tmp_path_factory.mktemp("other")
    venv.create(folder, symlinks=True)
    return str(folder / "bin" / "python")


@pytest.mark.parametrize(
    ("before", "env"),
    [((STALLWATCH, "run", "sh", "-c", f'{sys.executable} "$0"; exit $?'), {}), ((), AUTO)],
    ids=["launcher", "variable"],
)
def test_a_hang_in_a_process_below_is_caught(tmp_path, before, env):
    env = {"STALLWATCH_BUDGETS": '{"fetch": 0.5}', "STALLWATCH_ON_STALL": "abort", **env}
    done = run_program(tmp_path, GRAPH, before=before, env=env)
    assert done.returncode == 1
    assert done.incidents[0]["culprits"][0]["where"] == line_with("stuck", tmp_path / "app.py")
    assert "nothing was watched" not in done.stderr


@pytest.mark.parametrize(
    "words",
    [["python", "app.py"], ["./start"], ["parent.py"], ["env", "python", "parent.py"]],
    ids=" ".join,
)
def test_flags_and_the_local_store_reach_every_process(launch, words):
    files = {
        "app.py": """
            import toy, stallwatch
            toy.work()
            settings = stallwatch.default_watchdog().settings
            print(settings.stall_after, settings.store)
        """,
        "start": "#!/bin/sh\npython -c pass; python app.py",
        "parent.py": "import os; os.system('python -c pass; python app.py')",
    }
    done = launch(STALLWATCH, "run", "--stall-after=2m", *words, files=files)
    assert (done.stdout, done.stderr) == ("worked\n120.0 local\n", "")
    assert launch(STALLWATCH, "run", "--no-store", *words).stdout == "worked\n300.0 None\n"


@pytest.mark.parametrize(
    "script", ["exit 7", "kill -TERM $$", "cat; echo $0", "yes | head -1", "ls /dev/fd/"]
)
def test_a_command_behaves_as_it_would_alone(launch, script):
    plain = launch("sh", "-c", script, input="typed")
    done = launch(STALLWATCH, "run", "sh", "-c", script, input="typed")
    assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(launch, send):
    source = """
        import os, signal, sys
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append("TERM"))
        print(os.getpid(), flush=True)
        sys.stdin.read()
        print(got)
    """
    options = {"start": subprocess.Popen, "stdin": subprocess.PIPE, "start_new_session": True}
    program = launch(STALLWATCH, "run", "python", "app.py", files={"app.py": source}, **options)
    assert int(program.stdout.readline()) == program.pid
    send(program.pid, signal.SIGTERM)
    assert program.communicate(timeout=PATIENCE)[0] == "['TERM']\n"


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["empty.py"], "imported no framework that stallwatch has an adapter for"),
        (["sh", "-c", "python empty.py; python empty.py"], "imported no framework"),
        (["python", "-c", "import os; os.fork() and os.wait()"], "imported no framework"),
        (["python", "-c", "import toy"], "imported toy but started no run"),
        (["python", "-c", "import toy, os; os._exit(0)"], "imported toy but started no run"),
        (["true"], "started no Python process that has stallwatch"),
        ([STALLWATCH, "run", "true"], "started no Python process"),
        (["sh", "-c", "python other.py; python other.py"], "smolagents has no adapter"),
    ],
)
def test_one_line_says_why_nothing_was_watched(launch, words, reason):
    files = {"empty.py": "", "other.py": "import smolagents", "smolagents.py": ""}
    done = launch(STALLWATCH, "run", *words, files=files)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (0, "")
    assert line.startswith("stallwatch: ")
    assert reason in line


def test_nothing_is_said_of_a_daemon_that_goes_on(launch):
    source = """
        import os, sys
        ready, tell = os.pipe()
        if os.fork():
            os.read(ready, 1)
            os._exit(0)
        os.close(2)
        os.write(tell, b"x")
        sys.stdin.read()
    """
    options = {"start": subprocess.Popen, "stdin": subprocess.PIPE}
    with launch(STALLWATCH, "run", "python", "app.py", files={"app.py": source}, **options) as it:
        assert it.stderr.read() == ""


def test_a_child_without_stallwatch_runs_untouched(launch, other_python):
    words = (other_python, "-c", "import sys, toy; toy.work(); print(sys.path, list(sys.modules))")
    done = launch(STALLWATCH, "run", *words)
    assert done.stdout == launch(*words).stdout
    assert "install stallwatch there" in done.stderr
    assert launch(*words, env=AUTO).stderr == ""


def test_the_users_sitecustomize_still_runs(launch, tmp_path):
    files = {"sitecustomize.py": "import toy; print('mine')"}
    source = "import toy; print(hasattr(toy.work, '__wrapped__'), type(toy.__loader__).__name__)"
    done = launch("python", "-c", source, files=files, env={**AUTO, "PYTHONPATH": str(tmp_path)})
    assert (done.stdout, done.stderr) == ("mine\nTrue SourceFileLoader\n", "")


@pytest.mark.parametrize(
    ("value", "on"), [("", False), ("0", False), (" Off", False), ("1", True), ("TRUE ", True)]
)
def test_the_variable_is_read_as_people_type_it(launch, value, on):
    source = "import toy; print(hasattr(toy.work, '__wrapped__'))"
    done = launch("python", "-c", source, env={"STALLWATCH_AUTO": value})
    assert (done.stdout, done.stderr) == (f"{on}\n", "")


def test_the_variable_loads_nothing_else_before_a_framework(launch):
    plain = set(json.loads(launch("python", "-c", MODULES).stdout))
    assert not [name for name in plain if "stallwatch" in name]
    source = f"import importlib.util as u, stallwatch, other; u.find_spec('toy'); {MODULES}"
    plain = set(json.loads(launch("python", "-c", source, files={"other.py": ""}).stdout))
    added = set(json.loads(launch("python", "-c", source, env=AUTO).stdout)) - plain
    assert {name.partition(".")[0] for name in added} <= {"stallwatch", "__future__", "atexit"}


@pytest.mark.parametrize(
    "flags",
    [[], ["--stall-after", "2m"], ["--notify", "json://127.0.0.1:9", "--store", "local"]],
    ids=["none", "limit", "addresses"],
)
def test_the_launcher_loads_nothing_that_gevent_must_patch_first(launch, flags):
    done = launch(STALLWATCH, "run", *flags, "app.py", files={"app.py": MODULES})
    assert not HEAVY & set(json.loads(done.stdout))


def test_a_bad_variable_is_left_out_and_the_others_hold(launch):
    source = """if True:
        import toy, stallwatch
        toy.work()
        settings = stallwatch.default_watchdog().settings
        print(settings.stall_after, settings.run_id)
    """
    env = {**AUTO, "STALLWATCH_STALL_AFTER": "soon", "STALLWATCH_RUN_ID": "job"}
    done = launch("python", "-c", source, env=env)
    [line] = done.stderr.splitlines()
    assert (done.stdout, "STALLWATCH_STALL_AFTER" in line) == ("worked\n300.0 job\n", True)


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--stall-after", "soon"], {}, "stall_after: expected a positive duration"),
        ([], {"STALLWATCH_ON_STALL": "panic"}, "STALLWATCH_ON_STALL"),
        (["--store", "mysql://db"], {}, "store: expected"),
        ([], {"STALLWATCH_NOTIFY": "nonesuch://x"}, "notify"),
        (["--stal-after", "2m"], {}, "No such option"),
    ],
)
def test_a_bad_setting_stops_the_launch(launch, flags, env, cause):
    done = launch(STALLWATCH, "run", *flags, "echo", "started", env=env)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def test_a_first_run_on_a_loop_that_forbids_file_access_is_watched(launch):
    """As under `langgraph dev`."""
    source = """
        import asyncio, sys, blockbuster, toy, stallwatch
        async def main():
            sys.path.append("/")
            import other
            toy.work()
            for watchdog in (stallwatch.default_watchdog(), stallwatch.Watchdog()):
                print(watchdog.settings.store)
        with blockbuster.blockbuster_ctx():
            asyncio.run(main())
    """
    files = {"app.py": source, "other.py": ""}
    done = launch(STALLWATCH, "run", "python", "-B", "app.py", files=files)
    assert (done.stdout, done.stderr) == ("worked\nlocal\nlocal\n", "")


def test_every_public_name_can_be_had():
    assert {name for names in stallwatch._HOMES.values() for name in names} == {*stallwatch.__all__}
    assert all(callable(getattr(stallwatch, name)) for name in stallwatch.__all__)
    assert {*stallwatch.__all__} <= {*dir(stallwatch)}


def test_a_script_with_no_ending_is_run_by_this_python(launch):
    files = {"tool": "#!/usr/bin/env python9\nimport sys; print(sys.executable)"}
    assert Path(launch(STALLWATCH, "run", "./tool", files=files).stdout).parent.samefile(
        Path(sys.executable).parent
    )


def test_the_quick_reader_agrees_with_click_on_every_setting(monkeypatch):
    seen = []

    def prepare(words, **rest):
        seen.append({"words": words, **rest})
        raise run.Refused

    monkeypatch.setattr(run, "prepare", prepare)
    for name in PARSERS:
        flag = name.replace("_", "-")
        for flags in ([f"--{flag}", "x"], [f"--{flag}=a=b", f"--{flag}", "-m"], [f"--no-{flag}"]):
            seen.clear()
            words = ["-m", *flags, "--", "app", "--help"]
            CliRunner().invoke(main, ["run", *words])
            assert run.read(words) == (seen[0] if seen else None), words


def test_adapters_are_found_as_importlib_finds_them():
    from importlib.metadata import entry_points

    assert set(frameworks.with_adapter()) == entry_points(group="stallwatch.adapters").names
