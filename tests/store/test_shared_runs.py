"""Processes that open the same run, each with a clock that disagrees with the others'."""

import pytest

from stallwatch.store import local_records as local
from stallwatch.store.base import LEASE, StoreError
from stallwatch.store.cache import StoreCache
from stallwatch.tracking.steps import Step, Wait


def begin(worker, name, id="order-17", waits_on=None):
    step = Step(name, worker.run("review", id=id).open()).open()
    if waits_on:
        Wait(step, (waits_on,), False, False).__enter__()
    return step


def test_progress_in_one_process_counts_for_all_until_it_stops(world):
    idle, busy = world.worker(stall_after=5), world.worker(stall_after=500)
    polling, working = begin(idle, "collect"), begin(busy, "write")
    world.advance(12, lambda: (polling.heartbeat(), working.progress()))
    assert idle.opened == []
    world.advance(7, polling.heartbeat)
    assert [incident.kind for incident in idle.opened] == ["stall"]


def test_progress_in_another_run_does_not_count(world):
    idle, busy = world.worker(stall_after=5), world.worker()
    polling, working = begin(idle, "collect"), begin(busy, "write", id="order-18")
    world.advance(7, lambda: (polling.heartbeat(), working.progress()))
    assert len(idle.opened) == 1


def test_parts_too_short_to_be_published_are_progress_too(world):
    coordinator, worker = world.worker(stall_after=5), world.worker()
    begin(coordinator, "collect", waits_on="job")

    def job():
        with worker.run("task", id="order-17") as run, run.step("job"):
            pass

    world.advance(12, job)
    assert coordinator.opened == []


def test_a_remote_step_that_hangs_is_blamed_and_its_waiter_is_not(world):
    waiter, other = world.worker(stall_after=5), world.worker(stall_after=5)
    name = "critic " * 40  # longer than what is stored
    begin(waiter, "writer", waits_on=name)
    begin(other, name)
    world.advance(12)
    assert (len(waiter.opened), len(other.opened)) == (0, 1)


@pytest.mark.parametrize("renewed", [False, True])
def test_processes_that_wait_on_each_other_with_timeouts_make_one_stall(world, renewed):
    workers = [world.worker(stall_after=5), world.worker(stall_after=5)]
    steps = [begin(workers[0], "writer"), begin(workers[1], "critic")]
    waits = [Wait(steps[0], ("critic",), False, True), Wait(steps[1], ("writer",), False, True)]

    def wait_again():
        for wait in waits:
            wait.__enter__()

    wait_again()
    world.advance(12, wait_again if renewed else lambda: None)
    assert [incident.kind for worker in workers for incident in worker.opened] == ["stall"]
    world.advance(2, lambda: [step.progress() for step in steps])
    assert sum(len(worker.resolved) for worker in workers) == 1


def test_a_short_outage_makes_no_stall_of_a_remote_wait_and_a_long_one_does(world, monkeypatch):
    def refuse(*arguments):
        raise StoreError("down")

    waiter = world.worker(stall_after=5)
    begin(waiter, "writer", waits_on="critic")
    critic = begin(world.worker(), "critic")
    world.advance(1)
    monkeypatch.setattr(waiter.publisher.member.store, "write", refuse)
    world.advance(8, critic.progress)
    assert waiter.opened == []
    waiter.publisher.member.down_since -= LEASE
    world.advance(6, critic.progress)
    assert len(waiter.opened) == 1


def test_a_human_wait_or_a_budget_elsewhere_holds_the_limit_off(world):
    idle, other = world.worker(stall_after=5), world.worker(budgets={"train": 20})
    polling, asking = begin(idle, "collect"), begin(other, "approve")
    with asking.paused(human=True):
        world.advance(10, polling.heartbeat)
    Step("train", asking).open()
    world.advance(15, polling.heartbeat)
    assert idle.opened == []


def test_a_waiter_stalls_once_the_process_that_it_waits_on_is_gone(world, lapse):
    waiter, other = world.worker(stall_after=5), world.worker()
    begin(waiter, "writer", waits_on="critic")
    begin(other, "critic")
    world.advance(1)
    lapse()
    world.advance(9, silent=[other])
    [incident] = waiter.opened
    assert incident.culprits[0].detail == "waits on critic, but critic has no open step"


def test_only_what_has_changed_is_published(world, store):
    worker = world.worker()
    steps = [begin(worker, "fetch", id=None) for _ in range(3 * local.IN_TURN)]
    world.advance(1)
    [(process, before)] = store.leases().items()
    steps[0].close()
    steps[-1].run.close()
    world.advance(1)
    records = store.read({process: before.version})[process].records
    assert sorted(body is None for body in records.values()) == [False, True]


def test_runs_and_steps_past_the_limits_are_counted(world, store, monkeypatch):
    monkeypatch.setattr(local, "MAX_RUNS", 1)
    monkeypatch.setattr(local, "MAX_STEPS", 1)
    worker = world.worker()
    begin(worker, "a"), begin(worker, "b")
    world.advance(0.25)
    cached = StoreCache(store)
    cached.refresh()
    [process] = cached.processes.values()
    assert (process.card.unlisted, [run.unlisted for run in process.runs.values()]) == (1, [1])


def test_no_content_is_stored(world, store):
    worker = world.worker(stall_after=1)
    with worker.run("job") as run, run.step("fetch", input="SECRET") as step:
        step.output = "SECRET"
        world.advance(2)
        stored = str(store.read(dict.fromkeys(store.leases(), 0)))
    assert "Stalled" in stored
    assert "SECRET" not in stored
    assert "world.advance" not in stored
