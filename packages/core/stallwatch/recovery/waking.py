"""How each kind of wait is ended, without breaking what other steps use."""

from __future__ import annotations

import os
import socket
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from stallwatch.cpython.sockets import RealSocket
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
        return partial(_kill_trees, block.pids) if _may_kill(step, block) else None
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
        RealSocket.shutdown(sock, socket.SHUT_RDWR)


def _shut_descriptor(descriptor: int) -> None:
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
        _shut(copy)


def _tree_of(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def _kill_trees(pids: Iterable[int]) -> None:
    for each in [each for pid in pids for each in _tree_of(pid)]:
        with suppress(psutil.Error):
            each.kill()


def _may_kill(step: Step, block: Block) -> bool:
    """A child that is older than the step may be a server that other steps use. So may a new one
    that takes requests, unless the step waits for it to end."""
    if not block.pids or not all(_is_newer(step, pid) for pid in block.pids):
        return False
    if block.reason is Reason.CHILD and not block.on_pipe:
        return True
    requests = getattr(block.subject, "stdin", None)
    return (requests is None or requests.closed) and not any(map(_takes_requests, block.pids))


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
