"""A watchdog whose time passes only while the program has nothing to do.

On a busy machine a healthy step can take seconds, and would pass a short limit on the real clock.
This clock stands still for as long as any thread wants a processor, and runs fast once all are
blocked. So a hang is found at once, and slow healthy work never is.
"""

import os
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from support import Clock, Watched

SAMPLE = 0.004  # real seconds between two looks at the threads
TICK = 0.1  # what passes on the clock after each quiet spell
QUIET = 3  # samples in a row that make a quiet spell


def is_busy(process):
    """Whether a thread of this process, or of a child, is running or waits for its turn to."""
    own = str(threading.get_native_id())
    with suppress(OSError):  # it has just ended
        for thread in os.listdir(f"/proc/{process}/task"):
            folder = Path(f"/proc/{process}/task/{thread}")
            if thread != own and (folder / "stat").read_text().rpartition(") ")[2][0] in "RD":
                return True
            with suppress(FileNotFoundError):
                if any(map(is_busy, (folder / "children").read_text().split())):
                    return True
        return False
    return Path("/proc/self").exists()


class WatchedWhileIdle(Watched):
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
