"""Reads what a thread or greenlet is blocked on: from known library frames, or from its last call.

Functions and classes are known by name, which still holds after gevent or eventlet replaces them.
"""

from __future__ import annotations

import concurrent.futures
import io
import re
import sys
from types import BuiltinFunctionType, FrameType, MethodDescriptorType, ModuleType
from types import WrapperDescriptorType as SlotWrapperType
from typing import Any

from stallwatch.cpython.executors import POOL_JOB, is_done, processes_of, processes_of_result
from stallwatch.cpython.frames import function_of, module_of, package_of
from stallwatch.cpython.sites import Site, site_of
from stallwatch.cpython.sleep import interruptible
from stallwatch.cpython.variables import MISSING, attribute, is_a, local, type_name, variables
from stallwatch.stacks.blocks import Block, Reason, library_tail
from stallwatch.stacks.sockets import socket_block, socket_near, socket_of

LOOP_CALLBACK = "asyncio.events.Handle._run"
LOCK, RLOCK = "_thread.lock", "_thread.RLock"

# The standard library's waits that end in `Condition.wait`.
_ON_CONDITION = {
    "threading.Condition.wait": Reason.CONDITION,
    "threading.Event.wait": Reason.EVENT,
    "threading.Barrier.wait": Reason.BARRIER,
    "threading.Semaphore.acquire": Reason.SEMAPHORE,
    "queue.Queue.get": Reason.QUEUE_GET,
    "queue.Queue.put": Reason.QUEUE_PUT,
    "queue.Queue.join": Reason.QUEUE_JOIN,
    "concurrent.futures._base.Future.result": Reason.FUTURE,
    "concurrent.futures._base.Future.exception": Reason.FUTURE,
    "concurrent.futures._base.wait": Reason.FUTURES,
    "concurrent.futures._base.as_completed": Reason.FUTURES,
}
# Those that end in C, and have their timeout, if any, in a variable of that name.
_ON_SYSTEM = {
    "multiprocessing.queues.Queue.get": Reason.QUEUE_GET,
    "multiprocessing.queues.Queue.put": Reason.QUEUE_PUT,
    "multiprocessing.queues.JoinableQueue.join": Reason.QUEUE_JOIN,
    "multiprocessing.synchronize.Event.wait": Reason.EVENT,
    "multiprocessing.synchronize.Condition.wait": Reason.CONDITION,
    "multiprocessing.connection._ConnectionBase.recv": Reason.PIPE,
    "multiprocessing.connection._ConnectionBase.recv_bytes": Reason.PIPE,
    "multiprocessing.connection._ConnectionBase.send": Reason.FULL_PIPE,
    "multiprocessing.connection.wait": Reason.PIPE,
    "socket.getaddrinfo": Reason.DNS,
    "getpass.unix_getpass": Reason.PASSWORD,
    "getpass.fallback_getpass": Reason.PASSWORD,
}
# C functions, each with the position of its timeout if it takes one.
_CALLS: dict[str, tuple[Reason, int | None]] = {
    "time.sleep": (Reason.SLEEP, None),
    "builtins.input": (Reason.STDIN, None),
    f"{LOCK}.acquire": (Reason.LOCK, 1),
    f"{LOCK}.acquire_lock": (Reason.LOCK, 1),
    f"{LOCK}.__enter__": (Reason.LOCK, 1),
    f"{RLOCK}.acquire": (Reason.LOCK, 1),
    f"{RLOCK}.__enter__": (Reason.LOCK, 1),
    "_multiprocessing.SemLock.acquire": (Reason.PROCESS_LOCK, 1),
    "_multiprocessing.SemLock.__enter__": (Reason.PROCESS_LOCK, 1),
    "_signal.pause": (Reason.SLEEP, None),
    "_queue.SimpleQueue.get": (Reason.QUEUE_GET, 1),
    "select.select": (Reason.SELECT, 3),
    "select.poll.poll": (Reason.SELECT, None),
    "select.epoll.poll": (Reason.SELECT, None),
    "posix.system": (Reason.CHILD, None),
    "posix.wait": (Reason.CHILD, None),
    "posix.waitpid": (Reason.CHILD, None),
}
_PIPES = (Reason.PIPE, Reason.FULL_PIPE)
_GREEN_PACKAGES = ("gevent", "eventlet")
_GREEN_CALLS = {
    r"\.sleep$": Reason.SLEEP,
    r"Queue\.(get|peek|__next__)$": Reason.QUEUE_GET,
    r"Queue\.put$": Reason.QUEUE_PUT,
    r"Queue\.join$": Reason.QUEUE_JOIN,
    r"Event\.wait$": Reason.EVENT,
    r"Lock\w*\.": Reason.LOCK,
    r"Semaphore\.": Reason.SEMAPHORE,
    r"AsyncResult\.|Green(let|Thread)\.": Reason.FUTURE,
    r"(join|joinall|wait|waitall)$": Reason.FUTURES,
    r"getaddrinfo|gethostby": Reason.DNS,
    r"select": Reason.SELECT,
}


def read_thread(frames: list[FrameType]) -> Block:
    tail = library_tail(frames)
    for index in reversed(range(len(tail))):
        if function_of(tail[index]) in (POOL_JOB, LOOP_CALLBACK):
            tail = tail[index + 1 :]
            break
    if block := _child(tail):
        return block
    green: list[FrameType] = []  # what gevent or eventlet runs in place of a call into C
    while tail and package_of(tail[-1]) in _GREEN_PACKAGES:
        green.insert(0, tail.pop())
    for reader in (_condition, _join, _idle_loop, _other_library) if tail else ():
        if block := reader(tail):
            return block
    if green:
        return _green_call(
            function_of(green[0]), local(green[0], "self"), local(green[0], "timeout", ...)
        )
    site = site_of(frames[-1])
    block = _call(site, frames[-1]) if site else Block()
    if tail and block.kind == "unknown" and module_of(tail[-1]) in ("socket", "ssl"):
        return socket_block(socket_near(tail))
    return block


def _find(tail: list[FrameType], *functions: str) -> FrameType | None:
    return next((frame for frame in tail if function_of(frame) in functions), None)


def _child(tail: list[FrameType]) -> Block | None:
    for frame in tail:
        name = function_of(frame)
        if name.endswith(("subprocess.Popen.communicate", "subprocess.Popen.wait")):
            return Block(Reason.CHILD, local(frame, "timeout"), local(frame, "self"))
        if name == "multiprocessing.process.BaseProcess.join":
            return Block(Reason.CHILD, local(frame, "timeout"), pids=[local(frame, "self").pid])
        if name == "concurrent.futures.process.ProcessPoolExecutor.shutdown":
            return Block(Reason.CHILD, None, pids=processes_of(local(frame, "self")))
    return None


def _condition(tail: list[FrameType]) -> Block | None:
    top = tail[-1]
    if function_of(top) != "threading.Condition.wait":
        return None
    frame = _find(tail[-5:], *_ON_CONDITION) or top
    timeout = local(top, "timeout") and (local(frame, "timeout") or True)
    block = Block(_ON_CONDITION[function_of(frame)], timeout, local(frame, "self"))
    if block.reason is Reason.FUTURE:
        block.on = [block.subject]
    elif block.reason is Reason.FUTURES:
        futures = local(frame, "pending") or local(frame, "fs")
        block.on = [each for each in list(futures) if not is_done(each)]
        block.any = local(frame, "return_when") != concurrent.futures.ALL_COMPLETED
    elif pids := (pool := _find(tail, *_POOL_WAITS)) and processes_of_result(local(pool, "self")):
        block.reason, block.pids = Reason.PROCESS_POOL, pids
    return block


_POOL_WAITS = ("multiprocessing.pool.ApplyResult.wait", "multiprocessing.pool.IMapIterator.next")


def _join(tail: list[FrameType]) -> Block | None:
    if not (frame := _find(tail[-2:], "threading.Thread.join")):
        return None
    thread = local(frame, "self")
    ours = _find(tail, "concurrent.futures.thread.ThreadPoolExecutor.shutdown")
    block = Block(Reason.THREAD, local(frame, "timeout"), thread, [thread.ident], peer=thread.name)
    block.relation = "works" if ours else "shared"
    return block


def _idle_loop(tail: list[FrameType]) -> Block | None:
    """The thread is inside `asyncio.run`, so it waits for what that runs."""
    once = _find(tail[-2:], "asyncio.base_events.BaseEventLoop._run_once")
    if once is not None and module_of(tail[-1]) in ("selectors", "asyncio.windows_events"):
        main = _find(tail[::-1], "asyncio.base_events.BaseEventLoop.run_until_complete")
        on = [local(main, "future")] if main else []
        return Block(Reason.IDLE_LOOP, subject=local(once, "self"), on=on)
    on_uvloop = function_of(tail[-1]) == "asyncio.runners.Runner.run"  # which leaves no frame
    if on_uvloop and (task := local(tail[-1], "task")) is not None:
        return Block(Reason.IDLE_LOOP, subject=task.get_loop(), on=[task])
    return None


def _other_library(tail: list[FrameType]) -> Block | None:
    top = tail[-1]
    if top.f_code is interruptible.__code__:
        return Block(Reason.SLEEP)
    if frame := _find(tail, *_ON_SYSTEM):
        reason, timeout = _ON_SYSTEM[function_of(frame)], local(frame, "timeout")
        if reason is Reason.PASSWORD:
            return Block(reason)
        return Block(reason, timeout, None if reason in _PIPES else local(frame, "self"))
    if module_of(top) == "selectors":
        return Block(Reason.SELECT, local(top, "timeout"))
    return None


def _call(site: Site, frame: FrameType) -> Block:
    name, owner = _callee(site)
    if any(each is sys.stdin for each in site.owners):
        return Block(Reason.STDIN)
    if name in _CALLS:
        reason, position = _CALLS[name]
        subject = None if owner is MISSING or is_a(owner, ModuleType) else owner
        timeout = ... if position is None else _timeout(site, position)
        if reason is Reason.SELECT:  # a poller is no subject, and its timeout is often a None
            return Block(reason, ... if timeout is True else timeout)
        return Block(reason, timeout, subject)
    if name.startswith(_GREEN_PACKAGES):
        return _green_call(name, owner, ... if site.arguments else _timeout(site, 0))
    if name.startswith("sqlite3."):
        connection = attribute(owner, "connection")  # of a cursor
        connection = next((each for each in (connection, owner) if each is not MISSING), None)
        return Block(Reason.SQLITE, subject=connection, call=name)
    if sock := socket_of(owner):
        return socket_block(sock)
    if child := _child_behind([*site.owners, *site.arguments], frame):
        return Block(Reason.CHILD, None, child, on_pipe=True)
    return Block(Reason.CALL, call=name) if name else Block()


def _callee(site: Site) -> tuple[str, Any]:
    """The C function that is called, by as full a name as is known, and its object."""
    owner = next(iter(site.owners), None)
    if is_a(site.callee, BuiltinFunctionType):  # it may be a method that was kept in a variable
        owner = site.callee.__self__
    if name := _name_in_c(site.callee):
        return name, owner
    maker = _name_in_c(site.maker)
    return f"{maker}().{site.method}" if maker else site.method, owner


def _name_in_c(function: Any) -> str:
    if is_a(function, BuiltinFunctionType):
        owner = function.__self__
        home = function.__module__ if is_a(owner, ModuleType) or owner is None else type_name(owner)
        return f"{home}.{function.__name__}".replace("_sqlite3.", "sqlite3.")
    if type(function) in (MethodDescriptorType, SlotWrapperType):
        return f"{function.__objclass__.__module__}.{function.__qualname__}"
    if type(function).__name__ == "cython_function_or_method":
        return f"{function.__module__}.{function.__qualname__}"
    return ""


def _timeout(site: Site, position: int) -> object:
    """One that can't be read may well be there."""
    given = site.argument(position, "timeout")
    is_number = type(given) in (int, float)
    return None if given is None or (is_number and given == -1) else given if is_number else True


def _green_call(name: str, owner: Any, timeout: object) -> Block:
    if sock := socket_of(owner):
        return socket_block(sock)
    reason = next((r for call, r in _GREEN_CALLS.items() if re.search(call, name)), Reason.CALL)
    # A `gevent.Timeout` around the call can't be seen, so only one that is given here is known.
    given = type(timeout) in (int, float) and timeout != -1
    return Block(reason, timeout if given else ..., call=name if reason is Reason.CALL else None)


def _child_behind(values: list[Any], frame: FrameType) -> Any:
    """The `Popen` whose pipe is among these values."""
    pipes = [value for value in values if issubclass(type(value), io.IOBase)]
    for value in [*values, *variables(frame)] if pipes else ():
        if any(kind.__name__ == "Popen" for kind in type(value).__mro__):
            ends = [attribute(value, name) for name in ("stdin", "stdout", "stderr")]
            if any(end is pipe for end in ends for pipe in pipes):
                return value
    return None
