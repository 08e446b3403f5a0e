"""Which child processes are killed to free a step: only those that are its own.

A child that is older than the step may be a server that other steps use. So may a new one that
takes requests, unless the step waits for it to end.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from stallwatch.stacks.blocks import Block, Reason
from stallwatch.tracking.steps import Step

_TICK = 0.011  # the system counts a process's start in hundredths of a second


def may_kill(step: Step, block: Block) -> bool:
    if not block.pids or not all(_is_newer(step, pid) for pid in block.pids):
        return False
    if block.reason is Reason.CHILD and not block.on_pipe:
        return True
    requests = getattr(block.subject, "stdin", None)
    return (requests is None or requests.closed) and not any(map(_takes_requests, block.pids))


def _tree_of(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def kill_trees(pids: Iterable[int]) -> None:
    for each in [each for pid in pids for each in _tree_of(pid)]:
        with suppress(psutil.Error):
            each.kill()


def _takes_requests(pid: int) -> bool:
    """Whether it reads a pipe that we can still write to, or it or a child of its own listens."""
    with suppress(OSError):
        given = os.readlink(f"/proc/{pid}/fd/0")
        for ours in Path("/proc/self/fd").iterdir() if given.startswith("pipe:") else ():
            with suppress(OSError):
                if os.readlink(ours) == given and ours.lstat().st_mode & stat.S_IWUSR:
                    return True
    for each in _tree_of(pid):
        with suppress(psutil.Error, OSError):
            inet, local = each.net_connections(), each.net_connections("unix")
            if any(c.status == psutil.CONN_LISTEN for c in inet) or any(c.laddr for c in local):
                return True
    return False


def _is_newer(step: Step, pid: int) -> bool:
    with suppress(psutil.Error):
        started = psutil.Process(pid).create_time()
        if hasattr(time, "CLOCK_BOOTTIME"):  # the time of boot is known only to the second
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - (started - psutil.boot_time())
        else:
            age = time.time() - started
        return age <= step.run.clock() - step.started + _TICK
    return True  # it has ended
