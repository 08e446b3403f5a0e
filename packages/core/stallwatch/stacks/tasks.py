"""Reads what a suspended asyncio task is blocked on. `Task.get_stack` gives just one frame."""

from __future__ import annotations

import asyncio
from types import FrameType
from typing import Any

from stallwatch.cpython import coroutines as inside
from stallwatch.cpython.frames import function_of, module_of
from stallwatch.cpython.variables import attribute, is_a, local
from stallwatch.stacks.blocks import Block, Reason, library_tail
from stallwatch.stacks.sockets import socket_block, socket_near
from stallwatch.stacks.timers import is_in_step

_KNOWN = {
    "asyncio.locks.Lock.acquire": Reason.LOCK,
    "asyncio.locks.Semaphore.acquire": Reason.SEMAPHORE,
    "asyncio.locks.Event.wait": Reason.EVENT,
    "asyncio.locks.Condition.wait": Reason.CONDITION,
    "asyncio.locks.Barrier.wait": Reason.BARRIER,
    "asyncio.queues.Queue.get": Reason.QUEUE_GET,
    "asyncio.queues.Queue.put": Reason.QUEUE_PUT,
    "asyncio.queues.Queue.join": Reason.QUEUE_JOIN,
    "anyio._backends._asyncio.Lock.acquire": Reason.LOCK,
    "anyio._backends._asyncio.Semaphore.acquire": Reason.SEMAPHORE,
    "anyio.streams.memory.MemoryObjectReceiveStream.receive": Reason.QUEUE_GET,
    "anyio.streams.memory.MemoryObjectSendStream.send": Reason.QUEUE_PUT,
}
_NO_HOLDER = {id(each.__code__) for each in (asyncio.sleep, asyncio.Event.wait, asyncio.Queue.get)}
_ON_SOCKET = (
    "anyio._backends._asyncio.Socket",
    "asyncio.streams.",
    "asyncio.selector_events.",
    "asyncio.base_events.BaseEventLoop.create_connection",
    "websockets.",
)


def waits_on_nobody(task: Any) -> bool:
    """A quick look that spares most tasks a reading: sleeps, events and queues have no holder."""
    for _ in range(inside.MAX_DEPTH):
        if type(waiter := inside.awaited_by(task)) is not asyncio.Task:
            break
        task = waiter
    innermost = inside.coroutines_of(task)[-1:]
    code = getattr(innermost[0], "cr_code", None) if innermost else None
    return waiter is not None and id(code) in _NO_HOLDER


def read_task(waiter: Any, coroutines: list[Any], frames: list[FrameType]) -> Block:
    """`waiter` is the future that the task awaits."""
    if waiter is None or waiter.done() or not frames:
        return Block(Reason.READY)
    tail = library_tail(frames)
    block = (_library(tail) if tail else None) or Block(Reason.FUTURE, None, waiter, [waiter])
    if block.reason is not Reason.SLEEP and not block.timed:
        block.timeout = _has_timeout(coroutines, frames) or None
    return block


def _library(tail: list[FrameType]) -> Block | None:
    top, last = tail[-1], tail[-4:]
    names = [function_of(frame) for frame in last]
    name = names[-1]
    if name == "asyncio.tasks.sleep":
        return Block(Reason.SLEEP, subject=local(top, "future"))
    if name == "asyncio.base_events.BaseEventLoop.getaddrinfo":
        return Block(Reason.DNS)
    for frame in last:
        if module_of(frame) in ("asyncio.subprocess", "asyncio.streams"):
            child = inside.child_behind(local(frame, "self"))
            if type(child).__name__ == "Popen":
                on_pipe = module_of(frame) == "asyncio.streams"
                return Block(Reason.CHILD, None, child, on_pipe=on_pipe)
    if any(each.startswith(_ON_SOCKET) for each in names):
        return socket_block(socket_near(tail))
    for frame, each in zip(last, names, strict=True):
        if each in _KNOWN:
            return Block(_KNOWN[each], None, local(frame, "self"))
    if name == "asyncio.tasks._wait":
        pending = [each for each in list(local(top, "fs")) if not each.done()]
        one_will_do = local(top, "return_when") == asyncio.FIRST_COMPLETED
        return Block(Reason.FUTURES, None, None, pending, one_will_do)
    waits_for_one = name in ("asyncio.tasks.wait_for", "asyncio.tasks._cancel_and_wait")
    if waits_for_one and is_a(future := local(top, "fut"), asyncio.Future):
        return Block(Reason.FUTURE, None, future, [future])
    if name.startswith("asyncio.taskgroups.TaskGroup."):
        return Block(Reason.FUTURES, None, None, inside.parts_of(local(top, "self")) or ())
    if name == "anyio._backends._asyncio.TaskGroup.__aexit__":
        return Block(Reason.FUTURES, None, None, list(attribute(local(top, "self"), "_tasks")))
    return None


def _has_timeout(coroutines: list[Any], frames: list[FrameType]) -> bool:
    handles = [local(f, "timeout_handle") for f in frames if module_of(f) == "asyncio.tasks"]
    for coroutine in coroutines:
        managers = inside.managers_of(coroutine)
        handles += (inside.handle_of(each) for each in managers if is_a(each, asyncio.Timeout))
    return any(each is not None and is_in_step(inside.timer_of(each)) for each in handles)
