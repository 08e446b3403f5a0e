"""Thousands of stops at random moments. STOPS=5000 runs more of them, and SEED=2 others."""

import contextlib
import io
import logging
import os
import queue
import random
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from stallwatch import Culprit, Recover
from stallwatch.tracking.finding import Finding
from support import PATIENCE

STOPS, SEED = int(os.environ.get("STOPS", "250")), int(os.environ.get("SEED", "1"))


class Shared:
    """What a step and its neighbours use together."""

    def __init__(self):
        self.lock, self.rlock = threading.Lock(), threading.RLock()
        self.condition, self.permits = threading.Condition(), threading.BoundedSemaphore(2)
        self.event, self.items = threading.Event(), queue.Queue()
        self.pool = ThreadPoolExecutor(2)
        self.log = logging.Logger("torture")
        self.handler = logging.StreamHandler(io.StringIO())
        self.log.addHandler(self.handler)

    def use_with(self):
        with self.lock, self.rlock, self.permits:
            sum(range(20))

    def use_by_hand(self):
        self.lock.acquire()
        try:
            for _ in range(3):
                pass
        finally:
            self.lock.release()

    def use_condition(self):
        with self.condition:
            self.condition.notify_all()
            self.condition.wait(0.0001)

    def use_queue(self):
        self.items.put(1)
        with contextlib.suppress(queue.Empty):
            self.items.get_nowait()
            self.items.get(timeout=0.0001)

    def use_futures(self):
        future = Future()
        future.set_result(self.pool.submit(int).result())
        self.event.set()
        self.event.clear()

    def use_logging(self):
        self.log.error("%s", "line")

    @property
    def uses(self):
        return [getattr(self, name) for name in dir(self) if name.startswith("use_")]

    def held(self):
        """The names of the locks that can't be had."""
        locks = {
            "lock": self.lock,
            "rlock": self.rlock,
            "condition": self.condition,
            "semaphore": self.permits._cond,
            "event": self.event._cond,
            "queue": self.items.mutex,
            "pool": self.pool._shutdown_lock,
            "handler": self.handler.lock,
            "logging": logging._lock,
        }
        return [
            name
            for name, lock in locks.items()
            if not lock.acquire(timeout=PATIENCE / 3) or lock.release()
        ]


class Stops:
    """Stops steps as the watchdog's thread would, but at once and with no pause between looks."""

    def __init__(self, watch):
        self.dog = watch(clock=time.monotonic, on_stall=Recover(fallback=lambda *_: "replaced"))

    def stop(self, step):
        finding = Finding(
            kind="stall",
            run=step.run,
            summary="",
            culprits=[Culprit([])],
            remedy="each",
            over=lambda: step.closed,
        )
        engine, deadline = self.dog.engine, time.monotonic() + PATIENCE
        with engine.isolation.alone():
            case = engine.cases.take(finding, engine.scene())
            finding.steps = [step]  # only now, which saves reading its stack for the incident
            case.add(finding)
        while not step.closed:
            assert time.monotonic() < deadline, "the step was never stopped"
            self.dog.look()
            time.sleep(0.0002)
        self.dog.look()


@pytest.fixture(autouse=True)
def _quick_switches(caplog):
    caplog.set_level(logging.CRITICAL, "stallwatch")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(0.0001)
    yield
    sys.setswitchinterval(interval)


def torture(stops, work, *, on_main_thread, after_each=lambda: None):
    """Runs `work` as a step STOPS times, and stops each after a random while."""
    dice, steps, outcomes = random.Random(SEED), queue.SimpleQueue(), []
    stopped = threading.Semaphore(0)

    def working(run):
        for _ in range(STOPS):
            step = run.step("work")
            outcomes.append(step.call(lambda step=step: steps.put(step) or work()))
            assert run.step("next").call(sum, range(2000)) == 1999000
            assert stopped.acquire(timeout=PATIENCE)

    def stopping(run):
        for _ in range(STOPS):
            step = steps.get(timeout=PATIENCE)
            time.sleep(dice.uniform(0, 0.002))
            stops.stop(step)
            after_each()
            stopped.release()

    here, there = (working, stopping) if on_main_thread else (stopping, working)
    with stops.dog.run("r") as run, ThreadPoolExecutor(1) as pool:
        job = pool.submit(there, run)
        here(run)
        job.result()
    assert len(outcomes) == STOPS
    return set(outcomes)


@pytest.mark.parametrize("on_main_thread", [False, True])
@pytest.mark.parametrize("anywhere_fit", [False, True])
def test_no_lock_is_left_held(watch, monkeypatch, on_main_thread, anywhere_fit):
    if anywhere_fit:  # as if the best places had not come up for a while
        monkeypatch.setattr("stallwatch.recovery.threads.PICKY", 0)
    shared, done, dice = Shared(), threading.Event(), random.Random(SEED)
    uses = shared.uses

    def work():
        chosen = dice.sample(uses, dice.randint(1, 3))
        while True:
            for use in chosen:
                use()

    def neighbour():
        while not done.wait(0.001):
            for use in uses:
                use()

    def check():
        assert shared.held() == []

    other = threading.Thread(target=neighbour, daemon=True)
    other.start()
    try:
        outcomes = torture(Stops(watch), work, on_main_thread=on_main_thread, after_each=check)
    finally:
        done.set()
    other.join(PATIENCE)
    shared.pool.shutdown()
    assert (outcomes, other.is_alive(), shared.permits._value) == ({"replaced"}, False, 2)


@pytest.mark.parametrize("waiting", ["blocked", "busy"])
def test_a_step_that_ends_as_it_is_stopped_has_one_outcome_and_spares_the_next(watch, waiting):
    dice = random.Random(SEED)

    def work():
        end = time.monotonic() + dice.choice([0, 0.001, 0.002, 0.004, 0.05]) * dice.random()
        while waiting == "busy" and time.monotonic() < end:
            pass
        threading.Event().wait(max(end - time.monotonic(), 0))
        return "finished"

    assert torture(Stops(watch), work, on_main_thread=False) == {"finished", "replaced"}
