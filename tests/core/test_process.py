"""The life of the process: start-up, fork and exit."""

import gc
import threading
import weakref

import pytest

import stallwatch
from stallwatch.engine.workers import supervisor
from support import run_program, until


def test_an_alert_is_readable_on_stderr_with_no_set_up(tmp_path):
    source = """
        import stallwatch, time
        with stallwatch.Watchdog(stall_after=0.3).run("nightly") as run, run.step("export"):
            while not run.cases: time.sleep(0.5)
    """
    done = run_program(tmp_path, source)
    assert 'Stalled: "nightly" has made no progress' in done.stderr
    assert "at app.py:4 in <module>" in done.stderr
    assert [each["status"] for each in done.incidents] == ["open", "resolved"]


def test_the_core_loads_no_framework_and_nothing_heavy(tmp_path):
    source = """
        import stallwatch, sys
        with stallwatch.Watchdog().run("r"):
            heavy = {"langgraph", "crewai", "autogen_core", "httpx", "rich", "click"}
            print(heavy & set(sys.modules))
    """
    assert run_program(tmp_path, source).stdout == "set()\n"


def test_a_missing_framework_gives_one_line_that_names_the_extra():
    from stallwatch.adapter import require

    with pytest.raises(ImportError, match=r'^nowhere is not installed.*/stallwatch\[some\]"$'):
        require("nowhere", extra="some")


def test_a_thread_that_holds_the_process_is_named(tmp_path):
    source = """
        import stallwatch, threading
        told = threading.Event()
        limits = {"stall_after": 0.5, "budgets": {"r": 60}}
        with stallwatch.Watchdog(**limits, on_incident=lambda _: told.set()).run("r"):
            threading.Thread(target=told.wait, name="flusher").start()
    """
    first = run_program(tmp_path, source).incidents[0]
    assert first["kind"] == "exit_hang"
    [culprit] = first["culprits"]
    assert (culprit["path"], culprit["blocked_on"]) == (["r", "flusher"], "event")


def test_a_server_whose_runs_start_on_its_threads_is_no_exit_hang(tmp_path):
    source = """
        import stallwatch, threading, time
        dog = stallwatch.Watchdog(stall_after=0.5, budgets={"request": 60})
        def serve():
            with dog.run("request"):
                started.set()
            time.sleep(1.5)
        started = threading.Event()
        threading.Thread(target=serve).start()
        started.wait()
    """
    done = run_program(tmp_path, source)
    assert (done.returncode, done.incidents) == (0, [])


def test_a_forked_child_watches_its_own_runs_and_not_its_parents(tmp_path):
    source = """
        import multiprocessing, stallwatch, time
        dog = stallwatch.Watchdog(stall_after=0.5, budgets={"parent": 60})
        def child():
            with dog.run("child") as run:
                while not run.cases:
                    time.sleep(0.1)
        with dog.run("parent"):
            worker = multiprocessing.get_context("fork").Process(target=child)
            worker.start()
            worker.join()
    """
    done = run_program(tmp_path, source)
    assert [(each["run"], each["status"]) for each in done.incidents] == [
        ("child", "open"),
        ("child", "resolved"),
    ]


def test_a_watchdog_that_nobody_holds_takes_its_threads_with_it():
    before = set(supervisor.workers)
    for _ in range(20):
        with stallwatch.Watchdog(on_incident=print).run("r"):
            pass

    def lanes():
        gc.collect()
        return sum(worker.name == "on_incident" for worker in set(supervisor.workers) - before)

    assert until(lambda: lanes() <= 1)


def test_a_finished_step_keeps_none_of_its_data(simulate):
    class Secret:
        pass

    secret = Secret()
    alive = weakref.ref(secret)
    with simulate().run("r") as run:
        step = run.step("s", input=secret)
        step.call(lambda value: value, secret)
        del secret
        assert alive() is None


def test_workers_forked_before_the_first_run_give_their_runs_different_ids(tmp_path):
    source = """
        import os, stallwatch
        dog = stallwatch.Watchdog()
        for _ in range(3):
            if os.fork() == 0:
                with dog.run("request") as run:
                    print(run.id, flush=True)
                os._exit(0)
            os.wait()
    """
    assert len(set(run_program(tmp_path, source).stdout.split())) == 3


def test_a_thread_that_had_a_run_is_not_kept_alive(simulate):
    def work():
        with dog.run("r"):
            pass

    dog, thread = simulate(), threading.Thread(target=work)
    thread.start()
    thread.join()
    alive = weakref.ref(thread)
    del thread
    assert until(lambda: alive() is None)
