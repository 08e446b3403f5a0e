"""`stallwatch run` against plain `python`, on the same programs."""

import json
import os
import re
import signal
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest
from click.testing import CliRunner

from stallwatch.cli import main
from support import line_with, run_program

RUN = ("-m", "stallwatch", "run")
SCRIPT = str(Path(sys.executable).with_name("stallwatch"))

SELF_PORTRAIT = """
import __main__, atexit, os, pickle, signal, sys, threading
import click
names = sorted(globals())
class Thing: pass
def f(x: int): pass
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, names)
print(type(__loader__), __main__.Thing is Thing, f.__annotations__, sys.exc_info())
print(sys.stdin.read(), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
print(sys.version_info[:2] == (3, 12) or threading.active_count())
print(click.get_current_context(silent=True))
print(sorted(name for name in os.environ if not name.startswith("STALLWATCH_")))
atexit.register(lambda: print(pickle.dumps(Thing()), sys.argv))
sys.exit(7)
"""


def outcome(folder, *command):
    env = {**os.environ, "XDG_STATE_HOME": str(folder), "TMPDIR": str(folder)}
    done = subprocess.run(
        command, cwd=folder, env=env, input="typed", capture_output=True, text=True, timeout=60
    )
    errors = re.sub(r"stallwatch: nothing was watched.*\n", "", done.stderr)
    return done.returncode, done.stdout, errors


@pytest.mark.parametrize("target", [["pkg/app.py"], ["-m", "pkg.app"], ["pkg"], ["pkg.pyz"]])
def test_a_program_sees_what_it_would_under_python(tmp_path, target):
    (tmp_path / "pkg").mkdir()
    for name in ("app.py", "__main__.py"):
        (tmp_path / "pkg" / name).write_text(SELF_PORTRAIT)
    zipapp.create_archive(tmp_path / "pkg")
    arguments = [*target, "--help", "--", "-m", "--store", "two words"]
    plain = outcome(tmp_path, sys.executable, *arguments)
    assert plain[0] == 7
    assert outcome(tmp_path, SCRIPT, "run", *arguments) == plain


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("def f(): raise EOFError('gone')\nf()", 1),
        ("def f(:", 1),
        ("raise SystemExit('goodbye')", 1),
        ("import sys; sys.excepthook = lambda *e: print(e[2].tb_frame.f_code.co_name); 1 / 0", 1),
        ("import signal; signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("\ufeffprint('é')\r\n", 0),
    ],
)
def test_a_program_ends_as_it_would_under_python(tmp_path, source, status):
    (tmp_path / "app.py").write_text(source, encoding="utf-8")
    plain = outcome(tmp_path, sys.executable, "app.py")
    assert plain[0] == status
    assert outcome(tmp_path, sys.executable, *RUN, "app.py") == plain


def test_no_unused_framework_or_channel_is_loaded(tmp_path):
    source = "import sys, json; print(json.dumps(list(sys.modules)))"
    loaded = set(json.loads(run_program(tmp_path, source, before=RUN).stdout))
    assert "stallwatch" in loaded
    assert not loaded & {"langgraph", "crewai", "autogen_core", "httpx", "apprise", "rich"}


def test_flags_reach_every_watchdog_and_spawned_workers(tmp_path):
    source = """
        import multiprocessing, stallwatch
        def show():
            default = stallwatch.default_watchdog().settings
            stallwatch.watched(print)(end="")
            print(default.stall_after, default.store, stallwatch.Watchdog().settings.stall_after)
        if __name__ == "__main__":
            show()
            worker = multiprocessing.get_context("spawn").Process(target=show)
            worker.start()
            worker.join()
    """
    done = run_program(tmp_path, source, before=(*RUN, "--stall-after", "2m"))
    assert (done.stdout, done.stderr) == ("120.0 local 120.0\n" * 2, "")


def test_the_store_can_be_turned_off(tmp_path):
    source = "import stallwatch; print(bool(stallwatch.default_watchdog().settings.store))"
    env = {"STALLWATCH_STORE": "local"}
    assert run_program(tmp_path, source, before=(*RUN, "--no-store"), env=env).stdout == "False\n"


def test_a_store_that_cannot_be_opened_does_not_stop_the_program(tmp_path):
    (tmp_path / "file").touch()
    source = """
        import stallwatch
        with stallwatch.default_watchdog().run("job"):
            print("done")
    """
    done = run_program(tmp_path, source, before=RUN, env={"XDG_STATE_HOME": str(tmp_path / "file")})
    assert (done.returncode, done.stdout) == (0, "done\n")


def test_a_graph_is_watched_once_with_or_without_the_line(tmp_path):
    source = """
        import threading
        from langgraph.graph import START, StateGraph
        from stallwatch import StallError
        def fetch(state):
            threading.Event().wait()  # stuck
        graph = StateGraph(dict).add_node(fetch).add_edge(START, "fetch").compile()
        def attempt(config):
            try:
                graph.invoke({}, config)
            except StallError:
                print("stopped")
        attempt({})
        from stallwatch_langgraph import StallwatchCallback
        attempt({"callbacks": [StallwatchCallback()]})
    """
    flags = (SCRIPT, "run", "--budgets", '{"fetch": 0.5}', "--on-stall", "abort")
    done = run_program(tmp_path, source, before=flags)
    assert done.stdout == "stopped\n" * 2
    culprits = [c for i in done.incidents if i["status"] == "open" for c in i["culprits"]]
    assert [c["where"] for c in culprits] == [line_with("stuck", tmp_path / "app.py")] * 2
    assert all(c["stack"][n].startswith("app.py") for c in culprits for n in c["user_frames"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.py"], "can't open 'missing.py': no such file"),
        ([str(Path(__file__).parent)], "the folder has no __main__.py"),
        (["--stall-after", "soon", __file__], "stall_after: expected a positive duration"),
        (["--budgets", "{'a': 1}", __file__], 'double quotes as in {"name": "5m"}'),
        (["--store", "local", "--no-store", __file__], "exclude each other"),
    ],
)
def test_an_error_names_its_cause(arguments, cause):
    result = CliRunner().invoke(main, ["run", *arguments])
    assert result.exit_code == 2
    assert cause in result.output


@pytest.mark.parametrize(("value", "in_force"), [("90s", 90), ("soon", 300)])
def test_variables_that_the_program_loads_count(tmp_path, value, in_force):
    source = f"""
        import os, stallwatch
        os.environ["STALLWATCH_STALL_AFTER"] = "{value}"
        print(stallwatch.default_watchdog().settings.stall_after)
    """
    done = run_program(tmp_path, source, before=RUN)
    assert float(done.stdout) == in_force
    assert ("STALLWATCH_STALL_AFTER" in done.stderr) == (value == "soon")


def test_install_attaches_before_or_after_the_import_and_only_once(tmp_path):
    source = """
        import sys, stallwatch
        class Count:
            @stallwatch.hookimpl
            def stallwatch_start(self, watchdog):
                print("started")
        watchdog = stallwatch.install(stallwatch.Watchdog(plugins=[Count()]))
        print("langgraph" in sys.modules)
        from langgraph.graph import START, StateGraph
        assert stallwatch.install() is watchdog
        def node(state):
            print([[step.name for step in run.steps] for run in watchdog.engine.runs])
        StateGraph(dict).add_node(node).add_edge(START, "node").compile(name="g").invoke({})
    """
    assert run_program(tmp_path, source).stdout == "False\nstarted\n[['g', 'node']]\n"


def test_a_first_run_after_the_main_thread_has_ended_is_watched(tmp_path):
    source = """
        import threading, stallwatch
        from stallwatch.adapter import current
        from support import until
        def late():
            threading.main_thread().join()
            stallwatch.watched(until)(lambda: current().run.cases)
        threading.Thread(target=late).start()
    """
    done = run_program(tmp_path, source, before=(*RUN, "--stall-after", "0.3"))
    assert "stall" in [incident["kind"] for incident in done.incidents]


def test_a_programs_own_watchdog_gets_the_local_store(tmp_path):
    source = "import stallwatch; print(stallwatch.Watchdog().settings.store)"
    assert run_program(tmp_path, source, before=RUN).stdout == "local\n"
    assert run_program(tmp_path, source, before=(*RUN, "--no-store")).stdout == "None\n"


def test_relative_paths_stay_put_when_the_program_changes_directory(tmp_path):
    source = """
        import os, stallwatch
        os.chdir("/")
        settings = stallwatch.Watchdog().settings
        print(settings.incident_log, settings.store)
    """
    env = {"STALLWATCH_STORE": "sqlite:///./runs.db"}
    done = run_program(tmp_path, source, before=(*RUN, "--incident-log", "log"), env=env)
    assert done.stdout == f"{tmp_path}/log sqlite://{tmp_path}/runs.db\n"


@pytest.mark.parametrize("command", ["run", "check", "monitor"])
def test_a_second_url_without_its_flag_is_not_echoed(command):
    words = [command, "--notify", "json://localhost/a", "json://localhost/secret", __file__]
    result = CliRunner().invoke(main, words)
    assert (result.exit_code, "secret" in result.output) == (2, False)
    assert "--notify URL --notify URL" in result.output
