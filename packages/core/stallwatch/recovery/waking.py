"""How each kind of wait is ended, without breaking what other steps use."""

from __future__ import annotations

import _socket
import os
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import psutil

from stallwatch.cpython.variables import type_name
from stallwatch.stacks.blocks import Block, Reason
from stallwatch.stacks.threads import LOCK, RLOCK
from stallwatch.tracking.steps import Step

Wake = Callable[[], object]

_TICK = 0.011  # the system counts a process's start in hundredths of a second


def waker(step: Step, block: Block) -> Wake | None:
    """What would end this wait, if anything may."""
    if block.reason is Reason.IDLE_LOOP:
        return partial(block.subject.call_soon_threadsafe, int)
    if block.reason in (Reason.CHILD, Reason.CHILD_OUTPUT):
        is_own = block.pids and all(_is_own_child(step, pid) for pid in block.pids)
        return partial(_kill_trees, block.pids) if is_own else None
    if block.reason is Reason.CONNECT and block.socket and _is_connecting(block.socket):
        return partial(_shut, block.socket)
    if block.reason is not Reason.SOCKET:
        return None
    if block.descriptor is not None:
        return partial(_shut_descriptor, block.descriptor)
    return partial(_shut, block.socket) if block.socket and block.timeout is not ... else None


def _is_connecting(sock: socket.socket) -> bool:
    """One that listens, or takes datagrams, serves others too."""
    with suppress(OSError):
        listens = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return sock.type == socket.SOCK_STREAM and not listens
    return False


def only_waits(block: Block) -> bool:
    """Whether the call takes nothing that would have to be given back."""
    return block.kind in ("sleep", "socket", "subprocess", "stdin", "queue")


def giving_back(block: Block, *, by_signal: bool) -> Wake | None:
    """What leaves a lock free if an exception surfaces at the call that waits for it.

    None if there is no telling whether the thread will hold the lock then.
    """
    lock, is_sure = block.subject, block.timeout is None
    if type_name(lock) == RLOCK:
        return partial(lock.release)  # which fails unless the thread holds it
    if by_signal or (block.reason is Reason.THREAD and is_sure):
        return bool  # a signal ends the wait without the lock, and `join` gives its own back
    return partial(lock.release) if type_name(lock) == LOCK and is_sure else None


def _shut(sock: socket.socket) -> None:
    """Frees a blocked read or write at once, plain or TLS, which closing the socket does not."""
    with suppress(OSError):
        _socket.socket.shutdown(sock, socket.SHUT_RDWR)


def _shut_descriptor(descriptor: int) -> None:
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        _shut(copy)


def _kill_trees(pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            for each in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    each.kill()


def _is_own_child(step: Step, pid: int) -> bool:
    """One that is older than the step may be a server that other steps use."""
    with suppress(psutil.Error):
        started = psutil.Process(pid).create_time()
        if hasattr(time, "CLOCK_BOOTTIME"):  # the time of boot is known only to the second
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - (started - psutil.boot_time())
        else:
            age = time.time() - started
        return age <= step.run.clock() - step.started + _TICK
    return True  # it has ended
