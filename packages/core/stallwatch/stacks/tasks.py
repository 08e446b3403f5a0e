"""Reads what a suspended asyncio task is blocked on. `Task.get_stack` gives just one frame."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Iterator
from types import (
    AsyncGeneratorType,
    BuiltinMethodType,
    CoroutineType,
    FrameType,
    GeneratorType,
    MethodType,
)
from typing import Any

from stallwatch.cpython.frames import function_of, is_a, local, module_of
from stallwatch.stacks.blocks import Block, in_http, library_tail
from stallwatch.stacks.children import child_block
from stallwatch.stacks.sockets import socket_block, socket_near
from stallwatch.stacks.source import attribute
from stallwatch.tracking.steps import CURRENT

MAX_DEPTH = 1000

_LINKS: dict[type, tuple[str, str, str]] = {
    CoroutineType: ("cr_running", "cr_frame", "cr_await"),
    AsyncGeneratorType: ("ag_suspended", "ag_frame", "ag_await"),
    GeneratorType: ("gi_running", "gi_frame", "gi_yieldfrom"),
}
_WRAPPERS = {
    "async_generator_asend",
    "async_generator_athrow",
    "coroutine_wrapper",
    "anext_awaitable",
}
_KNOWN = {
    "asyncio.locks.Lock.acquire": ("lock", "waits for a lock"),
    "asyncio.locks.Semaphore.acquire": ("lock", "waits for a semaphore"),
    "asyncio.locks.Event.wait": ("event", "waits for an event that nobody has set"),
    "asyncio.locks.Condition.wait": ("event", "waits on a condition"),
    "asyncio.queues.Queue.get": ("queue", "waits on an empty queue"),
    "asyncio.queues.Queue.put": ("queue", "waits on a full queue"),
    "asyncio.queues.Queue.join": ("queue", "waits for a queue's items to be done"),
}
_NO_HOLDER = {each.__code__ for each in (asyncio.sleep, asyncio.Event.wait, asyncio.Queue.get)}
_SOCKET_MODULES = (
    "asyncio.streams",
    "asyncio.selector_events",
    "asyncio.base_events",
    "websockets",
)


def coroutines_of(task: asyncio.Task[Any]) -> Iterator[Any]:
    """The coroutines and generators that a task is suspended in, outermost first."""
    link: Any = task.get_coro()
    for _ in range(MAX_DEPTH):
        if names := _LINKS.get(type(link)):
            yield link
            link = getattr(link, names[2])
        elif type(link).__name__ in _WRAPPERS:
            link = next(iter(gc.get_referents(link)), None)
        else:
            return


def waits_on_nobody(task: Any) -> bool:
    """A quick look that spares most tasks a reading: sleeps, events and queues have no holder."""
    for _ in range(MAX_DEPTH):
        if type(waiter := getattr(task, "_fut_waiter", None)) is not asyncio.Task:
            break
        task = waiter
    link = task.get_coro()
    while type(link) is CoroutineType and type(inner := link.cr_await) is CoroutineType:
        link = inner
    return waiter is not None and getattr(link, "cr_code", None) in _NO_HOLDER


def frames_of(coroutines: list[Any]) -> list[FrameType]:
    frames = (getattr(each, _LINKS[type(each)][1]) for each in coroutines)
    return [frame for frame in frames if frame is not None]


def entered_by(coroutine: Any) -> Iterator[Any]:
    """The context managers that a suspended coroutine is in, or is entering."""
    for value in gc.get_referents(coroutine):
        if type(value) is MethodType:
            if getattr(value.__func__, "__name__", "") == "__aexit__":
                yield value.__self__
        elif type(value) is BuiltinMethodType and value.__name__ == "__exit__":
            yield value.__self__


def read_task(task: asyncio.Task[Any], coroutines: list[Any], frames: list[FrameType]) -> Block:
    waiter = getattr(task, "_fut_waiter", None)
    if waiter is None or waiter.done() or not frames:
        return Block("unknown", "is ready to run")
    tail = library_tail(frames)
    block = _library(tail) if tail else None
    if block is None:
        block = Block("future", "waits on a future", None, waiter, [waiter])
    if block.timeout is None:
        block.timeout = _timeout(coroutines, frames)
    return block


def _library(tail: list[FrameType]) -> Block | None:
    top = tail[-1]
    name = function_of(top)
    if name == "asyncio.tasks.sleep":
        return Block("sleep", "sleeps", subject=local(top, "future"))
    for frame in tail[-4:]:
        owner = local(frame, "self") if module_of(frame).startswith("asyncio.s") else None
        transport = attribute(owner, "_transport")
        child = attribute(transport, "_proc")
        if type(child) is object:  # a pipe's transport knows its process through its protocol
            child = attribute(attribute(attribute(transport, "_protocol"), "proc"), "_proc")
        if type(child).__name__ == "Popen":
            return child_block(child, None)
    anyio = any(function_of(frame).startswith("anyio._backends._asyncio.Socket") for frame in tail)
    if anyio or module_of(top).startswith(_SOCKET_MODULES) or (in_http(tail) and name in _KNOWN):
        return socket_block(socket_near(tail), http=in_http(tail), blocking=False)
    for frame in tail[-2:]:
        if known := _KNOWN.get(function_of(frame)):
            return Block(*known, None, local(frame, "self"))
    if name == "asyncio.tasks._wait":
        pending = [each for each in list(local(top, "fs")) if not each.done()]
        one_will_do = local(top, "return_when") == asyncio.FIRST_COMPLETED
        return Block("future", "waits on tasks", None, None, pending, one_will_do)
    if name in ("asyncio.tasks.wait_for", "asyncio.tasks._cancel_and_wait"):
        future = local(top, "fut")
        if is_a(future, asyncio.Future):
            return Block("future", "waits on a future", None, future, [future])
    if name.startswith("asyncio.taskgroups.TaskGroup."):
        return Block("future", "waits on tasks", None, None, list(local(top, "self")._tasks))
    if module_of(top).startswith("aiohttp"):
        return socket_block(None, http=True)
    return None


def _timeout(coroutines: list[Any], frames: list[FrameType]) -> object:
    timers = [local(f, "timeout_handle") for f in frames if module_of(f) == "asyncio.tasks"]
    for coroutine in coroutines:
        for manager in entered_by(coroutine):
            if is_a(manager, asyncio.Timeout):
                timers.append(manager._timeout_handler)  # type: ignore[attr-defined]
    return any(timer is not None and is_steps_own(timer) for timer in timers) or None


def is_steps_own(timer: Any) -> bool:
    """A timeout around a whole run doesn't make a deadlock in it any less of one."""
    if (context := getattr(timer, "_context", None)) is None:
        return True  # uvloop doesn't say whose it is
    step = context.get(CURRENT)
    return step is not None and not step.closed


def timed_tasks(loop: Any) -> Iterator[asyncio.Task[Any]]:
    """The tasks that an anyio deadline will cancel."""
    for timer in list(getattr(loop, "_scheduled", ())):
        scope = (
            getattr(timer._callback, "__self__", None)
            if type(timer._callback) is MethodType
            else None
        )
        if type(scope).__name__ == "CancelScope" and is_steps_own(timer):
            yield from list(attribute(scope, "_tasks"))
