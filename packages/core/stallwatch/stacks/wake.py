"""How a thread that has an interrupt pending is woken from its wait."""

from __future__ import annotations

import _socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import psutil


def waker(block: Any) -> Callable[[], object] | None:
    if block.waiter is not None:
        return lambda: _release(block.waiter)
    if block.reason == "socket" and block.socket is not None and block.timeout is not ...:
        return lambda: _socket.socket.shutdown(block.socket, _socket.SHUT_RDWR)
    if block.pids and block.reason != "process_pool":
        return lambda: _kill_trees(block.pids)
    if block.reason == "idle_loop":
        return lambda: block.subject.call_soon_threadsafe(int)
    return (lambda: None) if block.call == "sliced" else None


def _release(waiter: Any) -> None:
    with suppress(RuntimeError):
        waiter.release()


def _kill_trees(pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            for each in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    each.kill()
