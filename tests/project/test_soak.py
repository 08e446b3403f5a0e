"""A seeded slice of benchmarks/soak.py, and the same programs with stallwatch itself failing."""

from functools import partial

import pytest

from stallwatch import hookimpl
from support import soak as programs
from support.idle_time import WatchedWithoutCrowding
from support.soak import PROGRAMS, play, unwatched

soak = partial(programs.soak, kind=WatchedWithoutCrowding)


def test_healthy_runs_side_by_side_give_their_results_and_no_incident():
    assert soak(150, 0, seed=1, stall_after=30, threads=8) == []


@pytest.mark.parametrize("policy", ["recover", "retry"])
def test_each_hang_is_reported_once_and_freed_and_no_neighbour_is_touched(policy):
    assert soak(40, 30, seed=2, stall_after=5, threads=32, on_stall=policy) == []


def fail(*args, **kwargs):
    raise ZeroDivisionError


@pytest.mark.faults
def test_broken_plugins_and_a_full_disk_change_no_result():
    hooks = ("start", "detect", "opened", "incident", "flush", "stop")
    plugin = type(
        "Broken", (), {f"stallwatch_{name}": hookimpl(lambda self: fail()) for name in hooks}
    )
    options = {"plugins": [plugin()], "incident_log": "/dev/full"}
    assert soak(10, 10, seed=3, stall_after=4, threads=20, **options) == []


@pytest.mark.faults
@pytest.mark.parametrize(
    "place",
    [
        "stallwatch.tracking.repeats.note_finish",
        "stallwatch.tracking.repeats.note_start",
        "stallwatch.tracking.repeats.fingerprint",
        "stallwatch.tracking.tree.Tree.__init__",
        "stallwatch.recovery.effects.note_end",
        "stallwatch.detectors.scene.Scene.__init__",
        "stallwatch.engine.scheduler.Scheduler.serve",
    ],
)
def test_a_fault_of_stallwatchs_own_changes_no_result(watch, monkeypatch, place):
    monkeypatch.setattr(place, fail)
    watchdog = watch(on_stall="recover")
    results = [play(shape, watchdog)[0] for shape in range(len(PROGRAMS))]
    monkeypatch.undo()
    assert results == [unwatched(shape) for shape in range(len(PROGRAMS))]
