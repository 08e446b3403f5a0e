"""Remembers which step started each thread that could hold up the process's exit."""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

from stallwatch.cpython.frames import calling_line
from stallwatch.cpython.patches import Patch
from stallwatch.cpython.workers import is_pool_worker, noting_starts
from stallwatch.tracking.steps import Run, current
from stallwatch.tracking.tree import raw_path_of


class Starter(NamedTuple):
    raw_path: list[str]  # from the run down to the step
    where: str | None
    run: weakref.ref[Run]


_starters: weakref.WeakKeyDictionary[threading.Thread, Starter] = weakref.WeakKeyDictionary()


def _note(thread: threading.Thread) -> None:
    if (step := current()) is not None:
        # Frameworks start a pool's thread for every tool call, and its line would say little.
        where = None if is_pool_worker(thread) else calling_line()
        _starters[thread] = Starter(raw_path_of(step), where, weakref.ref(step.run))


recording = Patch(lambda: noting_starts(_note))
starter_of = _starters.get
