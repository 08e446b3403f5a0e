"""Keeps each part of a look from failing or blocking the others.

One thread looks at a time. If it gets stuck, the scheduler's next thread takes its lock away, and
the old one gives up its look if it ever wakes. A part that has two threads stuck in it is skipped
until one returns. One is no proof, since a finaliser can land in any part.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

from stallwatch.cpython.threads import RLock, monotonic, real_ident
from stallwatch.model.guard import fault, warn_once

MAX_STUCK = 2
RETRY_LOCK = 0.25  # the lock that is waited for may have been replaced


class _TakenOver(BaseException):
    """Unwinds a look that another thread has taken over."""


class Isolation:
    def __init__(self) -> None:
        self._lock = RLock()
        self._holder = 0
        self._running: Counter[object] = Counter()
        self.finished = 0  # parts, as a sign of progress

    @contextmanager
    def alone(self, timeout: float = inf) -> Iterator[bool]:
        """Be the one thread that looks. Gives False if the time ran out first."""
        deadline = monotonic() + timeout
        while not (lock := self._lock).acquire(timeout=min(RETRY_LOCK, timeout)):
            if monotonic() >= deadline:
                yield False
                return
        self._holder = real_ident()
        try:
            yield True
        except _TakenOver:
            pass
        finally:
            lock.release()

    def take_over(self) -> None:
        self._lock, self._holder = RLock(), 0

    def run(self, name: str, part: Callable[[], object], key: object = None) -> bool:
        """Run one part of a look. False if it failed or was skipped."""
        key = key or name
        if self._running[key] >= MAX_STUCK:
            warn_once(f"{name} has not returned, and is left out until it does")
            return False
        self._running[key] += 1
        try:
            part()
            worked = True
        except (KeyboardInterrupt, _TakenOver):
            raise
        except BaseException as error:
            fault(name, error)
            worked = False
        finally:
            self._running[key] -= 1
        if self._holder != real_ident():
            raise _TakenOver
        self.finished += 1
        return worked
