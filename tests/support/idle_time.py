"""Watchdogs that a busy machine can't fool.

There a healthy step can take seconds, and would pass a short limit. But a step that is only slow
wants a processor, and one that hangs does not. The kernel tells which it is.
"""

import os
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from support import PATIENCE, Clock, Watched

SAMPLE = 0.004  # real seconds between two looks at the threads
TICK = 0.1  # what passes on the clock after each quiet spell
QUIET = 3  # samples in a row that make a quiet spell
SHORT = 10  # seconds; a limit below this is within a busy machine's reach


def is_busy(process, children=True):
    """Whether a thread of this process, or of a child, is running or waits for its turn to."""
    own = str(threading.get_native_id())
    with suppress(OSError):  # it has just ended
        for thread in os.listdir(f"/proc/{process}/task"):
            folder = Path(f"/proc/{process}/task/{thread}")
            if thread != own and (folder / "stat").read_text().rpartition(") ")[2][0] in "RD":
                return True
            with suppress(FileNotFoundError):
                if children and any(map(is_busy, (folder / "children").read_text().split())):
                    return True
        return False
    return Path("/proc/self").exists()


def settle(patience=PATIENCE):
    """Wait until every other thread, and every child, has got as far as it can."""
    quiet, deadline = 0, time.monotonic() + patience
    while quiet < QUIET and time.monotonic() < deadline:
        threading.Event().wait(SAMPLE / 4)
        quiet = 0 if is_busy(os.getpid()) else quiet + 1


class WatchedOnceQuiet(Watched):
    """On the real clock and the real thread, which puts its looks off while the program is busy.

    A step that spins is still found, once it has had its limit in processor time.
    """

    def __init__(self, **options):
        super().__init__(**options)
        self.busy_since = None
        if self.engine.threaded and self.engine.shortest_limit < SHORT:
            self.look_now, self.engine.look = self.engine.look, self.look_once_quiet

    def look_once_quiet(self, now=None, *args, **kwargs):
        if now is not None:  # only the thread gives the time
            began, spent = self.busy_since = self.busy_since or (now, time.process_time())
            if not is_busy(os.getpid(), children=now < began + SHORT):  # a child may spin too
                self.busy_since = None
            elif time.process_time() < spent + max(self.engine.shortest_limit, 1):
                return
        self.look_now(now, *args, **kwargs)


class WatchedWithoutCrowding(Watched):
    """For a program that is never quiet. Its waits for a processor are lost time."""

    def __init__(self, **options):
        super().__init__(**options)
        self.looked = time.monotonic(), time.process_time()
        self.look_now, self.engine.look = self.engine.look, self.look_fairly

    def look_fairly(self, now):
        (then, spent), self.looked = self.looked, (now, time.process_time())
        if is_busy(os.getpid()):
            self.engine.discount(max(now - then - (self.looked[1] - spent), 0), now)
        self.look_now(now)


class WatchedWhileIdle(Watched):
    """Its clock stands still while the program is busy, and runs fast once all is blocked."""

    def __init__(self, **options):
        super().__init__(clock=Clock(), **options)
        self.ending = threading.Event()
        self.driver = threading.Thread(target=self.drive, name="test clock", daemon=True)
        self.driver.start()

    def drive(self):
        quiet = 0
        while not self.ending.wait(SAMPLE):
            quiet = 0 if not self.engine.runs or is_busy(os.getpid()) else quiet + 1
            if quiet == QUIET:
                quiet = 0
                self.clock.now += TICK
            if not quiet:
                self.look()

    def close(self, *args, **kwargs):
        self.ending.set()
        self.driver.join()
        super().close(*args, **kwargs)


@pytest.fixture
def watch():
    """Import it into a conftest, in place of the common one."""
    with ExitStack() as made:

        def make(**options):
            kind = Watched if "clock" in options else WatchedWhileIdle
            return made.enter_context(kind(**options))

        yield make
