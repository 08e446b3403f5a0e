"""Reads what a thread is blocked on: from known library frames, or else from the calling line."""

from __future__ import annotations

import builtins
import concurrent.futures
import io
import os
import queue
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinFunctionType, FrameType, MethodDescriptorType
from typing import Any

from stallwatch.cpython.frames import function_of, is_a, local, module_of
from stallwatch.stacks.blocks import Block, in_http, library_tail
from stallwatch.stacks.children import child_block, processes_block
from stallwatch.stacks.sockets import socket_block, socket_near, socket_of
from stallwatch.stacks.source import UNRESOLVED, Site, attribute, site_of

LOCK, RLOCK = type(threading.Lock()), type(threading.RLock())
POOL_JOB = "concurrent.futures.thread._WorkItem.run"
LOOP_CALLBACK = "asyncio.events.Handle._run"
SLICED_SLEEP = "stallwatch.recovery.interrupts._Sleep.__call__"

_sleep, _input = time.sleep, builtins.input

# The standard library's waits that end in `Condition.wait`.
_ON_CONDITION = {
    "threading.Condition.wait": ("event", "waits on a condition"),
    "threading.Event.wait": ("event", "waits for an event that nobody has set"),
    "threading.Barrier.wait": ("event", "waits at a barrier"),
    "threading.Semaphore.acquire": ("lock", "waits for a semaphore"),
    "queue.Queue.get": ("queue", "waits on an empty queue"),
    "queue.Queue.put": ("queue", "waits on a full queue"),
    "queue.Queue.join": ("queue", "waits for a queue's items to be done"),
    "concurrent.futures._base.Future.result": ("future", "waits on a future"),
    "concurrent.futures._base.Future.exception": ("future", "waits on a future"),
    "concurrent.futures._base.wait": ("future", "waits on futures"),
    "concurrent.futures._base.as_completed": ("future", "waits on futures"),
}


def read_thread(frames: list[FrameType]) -> Block:
    tail = library_tail(frames)
    for index in reversed(range(len(tail))):
        if function_of(tail[index]) in (POOL_JOB, LOOP_CALLBACK):
            tail = tail[index + 1 :]
            break
    for reader in (_child, _condition, _join, _idle_loop, _other_library):
        if tail and (block := reader(tail)):
            return block
    site = site_of(frames[-1])
    block = site and _call(site, frames[-1])
    if tail and (not block or block.kind in ("unknown", "socket")):
        http, networked = in_http(tail), module_of(tail[-1]) in ("socket", "ssl")
        if networked or (http and block and block.kind == "socket"):
            return socket_block(socket_near(tail) or (block.subject if block else None), http=http)
        if http:  # between two reads of a reply that drips, which is no computing
            return Block("http", "reads an HTTP reply")
    return block or Block()


def _find(tail: list[FrameType], *functions: str) -> FrameType | None:
    return next((frame for frame in tail if function_of(frame) in functions), None)


def _child(tail: list[FrameType]) -> Block | None:
    if frame := _find(tail, "subprocess.Popen.communicate", "subprocess.Popen.wait"):
        return child_block(local(frame, "self"), local(frame, "timeout"))
    if frame := _find(tail, "multiprocessing.process.BaseProcess.join"):
        return processes_block([local(frame, "self").pid], local(frame, "timeout"))
    if frame := _find(tail, "concurrent.futures.process.ProcessPoolExecutor.shutdown"):
        return processes_block(list(local(frame, "self")._processes))
    return None


def _condition(tail: list[FrameType]) -> Block | None:
    top = tail[-1]
    if function_of(top) != "threading.Condition.wait":
        return None
    frame = _find(tail[-5:], *_ON_CONDITION) or top
    kind, what = _ON_CONDITION[function_of(frame)]
    timeout = local(top, "timeout") and (local(frame, "timeout") or True)
    block = Block(kind, what, timeout, local(frame, "self"), wake=_releasing(local(top, "waiter")))
    if kind == "future" and block.subject is not None:
        block.on = [block.subject]
    elif kind == "future":
        futures = local(frame, "pending") or local(frame, "fs")
        block.on = [each for each in list(futures) if not concurrent.futures.Future.done(each)]
        block.any = local(frame, "return_when") != concurrent.futures.ALL_COMPLETED
    elif in_http(tail):
        block.kind, block.what = "http", "waits for a free connection in the HTTP pool"
    return block


def _releasing(waiter: Any) -> Callable[[], None] | None:
    def release() -> None:
        with suppress(RuntimeError):  # it was notified meanwhile
            waiter.release()

    return waiter and release


def _join(tail: list[FrameType]) -> Block | None:
    if not (frame := _find(tail[-2:], "threading.Thread.join")):
        return None
    thread = local(frame, "self")
    what = f'waits for the thread "{thread._name}" to end'
    block = Block("thread", what, local(frame, "timeout"), thread, [thread._ident])
    block.relation = (
        "works"
        if _find(tail, "concurrent.futures.thread.ThreadPoolExecutor.shutdown")
        else "shared"
    )
    return block


def _idle_loop(tail: list[FrameType]) -> Block | None:
    """The thread is inside `asyncio.run`, so it waits for what that runs."""
    once = _find(tail[-2:], "asyncio.base_events.BaseEventLoop._run_once")
    if once is None or module_of(tail[-1]) not in ("selectors", "asyncio.windows_events"):
        return None
    loop = local(once, "self")
    main = _find(tail[::-1], "asyncio.base_events.BaseEventLoop.run_until_complete")
    on = [local(main, "future")] if main else []
    return Block("future", "runs an idle event loop", subject=loop, on=on, wake=loop._write_to_self)


def _other_library(tail: list[FrameType]) -> Block | None:
    if function_of(tail[-1]) == SLICED_SLEEP:
        return Block("sleep", "sleeps", wake=lambda: None)
    if frame := _find(tail, "multiprocessing.queues.Queue.get"):
        return Block(
            "queue", "waits on an empty queue", local(frame, "timeout"), local(frame, "self")
        )
    if module_of(tail[-1]) == "multiprocessing.connection":
        return Block("subprocess", "waits on a pipe to another process")
    if _find(tail, "socket.getaddrinfo"):
        return Block("http" if in_http(tail) else "socket", "waits for a DNS lookup", None)
    if _find(tail, "getpass.unix_getpass", "getpass.fallback_getpass"):
        return Block("stdin", "waits for a password to be typed")
    if module_of(tail[-1]) == "selectors":
        return Block("socket", "waits for I/O", local(tail[-1], "timeout"))
    return None


def _call(site: Site, frame: FrameType) -> Block | None:
    owner, action, callee = next(iter(site.owners), UNRESOLVED), site.action, site.callee
    if is_a(callee, BuiltinFunctionType) and not is_a(callee.__self__, type(sys)):
        owner, action = callee.__self__, callee.__name__  # a bound method, kept in a variable
    if callee is _sleep or callee is time.sleep:
        return Block("sleep", "sleeps")
    if callee is _input or any(each is sys.stdin for each in site.owners):
        return Block("stdin", "reads standard input, which is not a terminal")
    if type(owner) in (LOCK, RLOCK) and action in ("acquire", "__enter__"):
        timeout = _timeout(site)
        return Block("lock", "waits for a lock", None if _is_minus_one(timeout) else timeout, owner)
    if is_a(owner, queue.SimpleQueue) and action == "get":
        return Block("queue", "waits on an empty queue", _timeout(site), owner)
    if sock := socket_of(owner):
        return socket_block(sock, http=False)
    if child := _child_behind([*site.owners, *site.arguments], frame):
        return child_block(child, None)
    if any(callee is getattr(os, name, None) for name in ("system", "waitpid", "wait")):
        return Block("subprocess", "waits on a child process", None)
    if callee is select.select:
        return Block("socket", "waits for I/O", site.arguments[3] if site.arguments[3:] else None)
    if is_a(callee, BuiltinFunctionType) or is_a(callee, MethodDescriptorType):
        return Block("unknown", f"is inside a call to {callee.__qualname__}")
    return None


def _timeout(site: Site) -> object:
    """The timeout of `acquire` or `get`. One that can't be read may well be there."""
    given = site.keywords.get("timeout", site.arguments[1] if site.arguments[1:] else None)
    return True if given is UNRESOLVED or None in site.keywords else given


def _is_minus_one(value: object) -> bool:
    return type(value) in (int, float) and value == -1


def _child_behind(values: list[Any], frame: FrameType) -> subprocess.Popen[Any] | None:
    """The child whose pipe is among these values."""
    pipes = [value for value in values if is_a(value, io.IOBase)]
    for value in [*values, *frame.f_locals.values()] if pipes else ():
        if is_a(value, subprocess.Popen):
            ends = [attribute(value, name) for name in ("stdin", "stdout", "stderr")]
            if any(end is pipe for end in ends for pipe in pipes):
                return value
    return None


def native_id(ident: int) -> int | None:
    thread: threading.Thread | None = threading._active.get(ident)  # type: ignore[attr-defined]
    return None if thread is None else thread.native_id


def cpu_time(ident: int) -> float | None:
    """A thread's CPU clock, on Linux. `pthread_getcpuclockid` can crash on one that has ended."""
    if sys.platform != "linux" or (native := native_id(ident)) is None:
        return None
    try:
        return time.clock_gettime((~native << 3) | 6)
    except OSError:
        return None
