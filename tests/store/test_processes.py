"""Real processes, a real monitor and both back ends. A lease is long, so a test covers several."""

import signal
import time

from stallwatch.store.base import LEASE
from stallwatch.store.cache import StoreCache
from support import until

WAITER = """
    import pathlib, sys, time, stallwatch
    me, other = sys.argv[1:]
    with stallwatch.Watchdog().run("review", id="order-17") as run:
        def work():
            with stallwatch.waiting_on(other):
                while not pathlib.Path("go").exists():
                    time.sleep(0.05)  # line 8
        run.step(me).call(work)
"""

WORKER = """
    import ctypes, pathlib, sys, time, stallwatch
    name = sys.argv[1]
    with stallwatch.Watchdog().run(name) as run:
        with run.step("plan"):
            pass
        with run.step("fetch", agent="researcher", input="SECRET"):
            while not pathlib.Path(name).exists():
                time.sleep(0.05)
            if name == "gil":
                ctypes.PyDLL(None).sleep(600)
"""


def listed(store):
    """The last open step of each run in the store, by the run's name."""
    cached = StoreCache(store)
    cached.refresh()
    records = [part.record for parts in cached.runs.values() for part in parts.values()]
    return {record.name: record.steps[-1].name for record in records}


def all_of(monitors, kind=None, status="open"):
    return [incident for monitor in monitors for incident in monitor.incidents(kind, status)]


def test_two_monitors_report_a_cycle_once_through_a_restart(fleet, place, store):
    monitors = [fleet.monitor(), fleet.monitor()]
    workers = [fleet.program(WAITER, "writer", "critic"), fleet.program(WAITER, "critic", "writer")]
    [incident] = until(lambda: all_of(monitors))
    assert (incident["kind"], incident["run_id"]) == ("deadlock", "order-17")
    assert sorted(incident["cycle"]) == ["critic", "writer"]
    assert {c["where"] for c in incident["culprits"]} == {"app2.py:8", "app3.py:8"}
    assert all(f"pid {worker.pid} " in str(incident["culprits"]) for worker in workers)

    time.sleep(1)
    place.restart()
    until(lambda: listed(store))
    time.sleep(2)
    assert not all_of(monitors, status="resolved")

    (fleet.folder / "go").touch()
    [resolved] = until(lambda: all_of(monitors, status="resolved"))
    assert resolved["id"] == incident["id"]
    assert all_of(monitors) == [incident]
    assert [(worker.wait(), worker.incidents()) for worker in workers] == [(0, [])] * 2


def test_killed_stopped_and_frozen_processes_are_lost_and_clean_exits_are_not(fleet, store):
    monitors = [fleet.monitor(), fleet.monitor()]
    names = ("killed", "stopped", "gil", "clean", "healthy")
    workers = {name: fleet.program(WORKER, name) for name in names}
    until(lambda: listed(store) == dict.fromkeys(names, "fetch"))
    (fleet.folder / "clean").touch()
    workers["clean"].wait()
    (fleet.folder / "gil").touch()
    workers["killed"].kill()
    workers["stopped"].send_signal(signal.SIGSTOP)

    until(lambda: len(all_of(monitors)) >= 3)
    time.sleep(1)
    lost = {incident["run"]: incident for incident in all_of(monitors, "process_lost")}
    assert len(all_of(monitors)) == 3
    for name, fate in {"killed": "gone", "stopped": "stopped", "gil": "still there"}.items():
        assert lost[name]["summary"].endswith(f"it is {fate}")
        assert lost[name]["pid"] == workers[name].pid
        assert lost[name]["culprits"][0]["path"] == [name, "researcher", "fetch"]
        assert (lost[name]["steps_completed"], lost[name]["last_step"]) == (1, "plan")
    assert "SECRET" not in str(lost)

    workers["stopped"].send_signal(signal.SIGCONT)
    [back] = until(lambda: all_of(monitors, status="resolved"))
    assert back["id"] == lost["stopped"]["id"]


def test_an_outage_is_one_warning_and_no_loss_and_local_detection_goes_on(fleet, place, store):
    monitor = fleet.monitor()
    steady, ending = fleet.program(WORKER, "steady"), fleet.program(WORKER, "ending")
    until(lambda: len(listed(store)) == 2)
    time.sleep(0.5)
    with place.frozen():
        over = time.monotonic() + LEASE + 1
        stuck = fleet.program(WORKER, "stuck", env={"STALLWATCH_STALL_AFTER": "0.5"})
        until(lambda: stuck.incidents("stall"))
        until(lambda: "can't be used" in ending.output())
        (fleet.folder / "ending").touch()
        assert ending.wait() == 0
        time.sleep(max(over - time.monotonic(), 0))
    until(lambda: "stuck" in listed(store))
    until(lambda: f"(pid {ending.pid} " in monitor.output())
    assert monitor.incidents() == []
    assert steady.output().count("stallwatch:") == 1
    assert monitor.output().count("can't be used") == 1


def test_a_recovering_process_breaks_a_cycle_with_one_victim_and_one_alert(fleet):
    monitor, abort = fleet.monitor(), {"STALLWATCH_ON_STALL": "abort"}
    workers = [
        fleet.program(WAITER, "writer", "critic", env=abort),
        fleet.program(WAITER, "critic", "writer", env=abort),
    ]
    [victim] = until(lambda: [worker for worker in workers if worker.poll() is not None])
    assert "StallError: Deadlock: " in victim.output()
    time.sleep(2.5)
    assert [worker.poll() for worker in workers].count(None) == 1
    assert len(all_of([monitor, *workers])) == 1


def test_without_a_monitor_one_process_reports_a_cycle_at_its_limit(fleet):
    limit = {"STALLWATCH_STALL_AFTER": "3"}
    workers = [
        fleet.program(WAITER, "writer", "critic", env=limit),
        fleet.program(WAITER, "critic", "writer", env=limit),
    ]
    until(lambda: all_of(workers, "deadlock"))
    time.sleep(1.5)
    [incident] = all_of(workers, "deadlock")
    assert sorted(incident["cycle"]) == ["critic", "writer"]


def test_a_process_that_dies_as_its_first_run_opens_is_listed(fleet, store):
    source = """
        import os, stallwatch, stallwatch.store.publisher as publisher
        publisher.SIGN_ON = 30  # however busy the machine
        with stallwatch.Watchdog().run("brief"):
            os.kill(os.getpid(), 9)
    """
    assert fleet.program(source).wait() == -signal.SIGKILL
    assert list(listed(store)) == ["brief"]


FORKS = """
    import multiprocessing, os, pathlib, time, stallwatch, stallwatch.store.publisher as publisher
    publisher.SIGN_ON = publisher.SIGN_OFF_IN_CHILD = publisher.LAST_WORD = 30
    watchdog = stallwatch.Watchdog()

    def job(number):
        with watchdog.run(f"job{number}") as run, run.step("work"):
            while not pathlib.Path("go").exists():
                time.sleep(0.01)

    with watchdog.run("parent") as run, run.step("map"):
        time.sleep(0.3)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(job, range(2), chunksize=1)
"""


FORKS_INSIDE_A_RUN = """
    import multiprocessing, time, stallwatch, stallwatch.store.publisher as publisher
    publisher.SIGN_ON = publisher.SIGN_OFF_IN_CHILD = publisher.LAST_WORD = 30

    @stallwatch.watched
    def job(number):
        time.sleep(0.6)

    with stallwatch.Watchdog().run("parent") as run, run.step("map"):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(job, range(4), chunksize=1)
"""


def test_a_child_lists_its_parents_run_only_while_it_has_a_step_in_it(fleet, store):
    parent = fleet.program(FORKS_INSIDE_A_RUN)
    assert (parent.wait(), parent.output()) == (0, "")
    assert (len(store.leases()), listed(store)) == (3, {})


def test_forked_workers_report_as_themselves_and_a_terminated_pool_leaves_no_run(fleet, store):
    parent = fleet.program(FORKS)
    until(lambda: listed(store) == {"parent": "map", "job0": "work", "job1": "work"})
    cached = StoreCache(store)
    cached.refresh()
    assert [len(process.runs) for process in cached.processes.values()] == [1, 1, 1]
    assert len({process.card.pid for process in cached.processes.values()}) == 3
    (fleet.folder / "go").touch()
    assert (parent.wait(), parent.output()) == (0, "")
    assert listed(store) == {}
