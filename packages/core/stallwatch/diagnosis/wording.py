"""Puts a wait into words, with its advice. All the text for what a stack shows is here."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from stallwatch.cpython.sockets import RealSocket
from stallwatch.diagnosis.libraries import Inside
from stallwatch.model.durations import spoken
from stallwatch.model.fields import Explanation
from stallwatch.model.libraries import Library
from stallwatch.stacks.blocks import Block, Reason
from stallwatch.stacks.deaths import Death

MAX_NAMED = 4

# For each wait: what it is, and the word that joins its peer to that.
_WAITS = {
    Reason.UNKNOWN: ("is in a call that stallwatch can't see into", ""),
    Reason.CALL: ("is inside a call", ""),
    Reason.READY: ("is ready to run", ""),
    Reason.COMPUTING: ("is computing", ""),
    Reason.IMPORT: ("is importing a module", ""),
    Reason.SLEEP: ("sleeps", ""),
    Reason.LOCK: ("waits for a lock", " held by"),
    Reason.SEMAPHORE: ("waits for a semaphore", " held by"),
    Reason.PROCESS_LOCK: ("waits for a lock or semaphore that processes share", ""),
    Reason.FILE_LOCK: ("waits for a lock on a file", ""),
    Reason.SQLITE: ("waits for SQLite", ""),
    Reason.EVENT: ("waits for an event", ""),
    Reason.CONDITION: ("waits on a condition", ""),
    Reason.BARRIER: ("waits at a barrier", ""),
    Reason.QUEUE_GET: ("waits on an empty queue", ""),
    Reason.QUEUE_PUT: ("waits on a full queue", ""),
    Reason.QUEUE_JOIN: ("waits for a queue's items to be done", ""),
    Reason.FUTURE: ("waits on a future", ", held up by"),
    Reason.FUTURES: ("waits on several tasks", ", held up by"),
    Reason.POOL_JOB: ("waits on a job in a thread pool", ", held up by"),
    Reason.POOL_FULL: ("waits on a job queued in a pool with no free thread", ", held up by"),
    Reason.IDLE_LOOP: ("runs an idle event loop", ", held up by"),
    Reason.BLOCKED_LOOP: ("can't run, as its event loop is blocked", ""),
    Reason.UNSTARTED: ("waits on a coroutine that a blocked event loop has yet to start", ""),
    Reason.REPLY: ("waits for a reply", " from"),
    Reason.THREAD: ("waits for a thread to end", ""),
    Reason.CHILD: ("waits on a child process", ""),
    Reason.CHILD_OUTPUT: (
        "waits on a child process that has ended, but what that started holds its output open",
        "",
    ),
    Reason.PROCESS_POOL: ("waits on a job in a process pool", ", run by"),
    Reason.PIPE: ("waits on a pipe", ""),
    Reason.FULL_PIPE: ("writes to a pipe that is full", ""),
    Reason.FIFO: ("opens a named pipe or device, and nobody has opened its other end", ""),
    Reason.DEVICE: ("waits on a terminal or device", ""),
    Reason.DISK: ("waits for a disk or a network file system", ""),
    Reason.SOCKET: ("waits on a socket", " to"),
    Reason.CONNECT: ("waits for a connection", " to"),
    Reason.DNS: ("waits for a DNS lookup", ""),
    Reason.SELECT: ("waits for I/O", ""),
    Reason.STDIN: ("reads standard input, which is not a terminal", ""),
    Reason.PASSWORD: ("waits for a password to be typed", ""),
}
_WITH_PEER = {
    Reason.THREAD: "waits for {} to end",
    Reason.FULL_PIPE: "writes to {}, which is a pipe that is full",
    Reason.CHILD: "waits on the child process {}",
}

# By reason, or else by kind: what to do first, and how to give the wait a timeout.
_ADVICE: dict[str, tuple[str, str]] = {
    Reason.PROCESS_POOL: (
        "find out what the job is stuck on",
        "wait for its result with a timeout",
    ),
    Reason.POOL_FULL: ("find out what the pool's jobs are stuck on, or give it more threads", ""),
    Reason.IMPORT: ("import it as the program starts, or see what it does as it loads", ""),
    Reason.FILE_LOCK: ("find the process that holds it, with lslocks", ""),
    Reason.PIPE: ("check the other end of the pipe", "poll it with a timeout"),
    Reason.PROCESS_LOCK: (
        "look for a process that hangs, or was killed, while it holds it",
        "acquire it with a timeout",
    ),
    Reason.FULL_PIPE: ("find out why the other end has stopped reading", ""),
    Reason.FIFO: ("start the program at the other end, or open it with os.O_NONBLOCK", ""),
    Reason.DEVICE: ("check the device, or the program on that terminal", ""),
    Reason.DISK: ("check the mount that this file is on, and dmesg", ""),
    Reason.DNS: ("check the name, and this machine's resolver", ""),
    "socket": ("check the peer", "give the socket a timeout"),
    "lock": ("find out why the holder doesn't let go", "acquire the lock with a timeout"),
    "future": ("find who should complete the future", "wait on it with a timeout"),
    "queue": ("find who should serve the queue", "wait on it with a timeout"),
    "event": ("find who should set the event", "wait on it with a timeout"),
    "thread": ("look at what that thread does", "join it with a timeout"),
    "subprocess": (
        "see whether the child is asking a question, which stdin=DEVNULL would end",
        "run it with timeout=",
    ),
    "stdin": (
        "remove the prompt, or if someone will answer, use stallwatch.waiting_for_human()",
        "",
    ),
    "sleep": ("give the wait a deadline, or call stallwatch.mark_progress() if it is at work", ""),
    "cpu": (
        "check the loop's exit condition, or call stallwatch.mark_progress() if it is at work",
        "",
    ),
    "agent": ("check the name that it waits on, and that this step gets started", ""),
}
_OTHERWISE = ("if this step is just slow, give it a larger budget", "")

# Waits that mean the same in any library. The others are only how a library happens to wait.
_PLAIN = (
    Reason.IMPORT,
    Reason.DNS,
    Reason.STDIN,
    Reason.PASSWORD,
    Reason.CHILD,
    Reason.CHILD_OUTPUT,
    Reason.POOL_FULL,
    Reason.PROCESS_LOCK,
    Reason.FILE_LOCK,
    Reason.FULL_PIPE,
    Reason.FIFO,
    Reason.DISK,
)
# What sets the size of a pool, by the package of its class.
_POOL_SIZES = {"langchain_core": "max_concurrency"}


class Wait(NamedTuple):
    """All that the stacks show of one step's wait."""

    block: Block
    inside: Inside
    death: Death | None = None  # of a worker that could have ended it
    blocks_loop: bool = False
    frozen: Sequence[str] = ()  # the runs on that loop
    own_lock: bool = False  # the lock's holder is the waiter


def explain(wait: Wait) -> Explanation:
    block, inside = wait.block, wait.inside
    # A client that computes with a socket at hand is between two reads of a reply that drips.
    library = inside.library if block.reason is not Reason.COMPUTING or inside.peer else None
    if block.on or block.reason in _PLAIN or not (library or inside.package):
        told = _as_it_is(wait)
    elif library is not None:
        told = _in_known_library(block, inside, library)
    else:
        told = _in_unknown_library(block, inside)
    detail = told.what + (f", inside {inside.function}" if inside.function else "")
    detail += _timeout(told.timeout)
    timed = told.timeout is not None and told.timeout is not ...
    advice = told.check if timed or not told.set_timeout else f"{told.check}; {told.set_timeout}"
    if wait.death is not None:
        detail += f"; {_died(wait.death)}"
        advice = "fix that error, and have the producer pass its failures on to the waiter"
    if wait.blocks_loop:
        detail += f"; this blocks the event loop, which freezes {_runs(wait.frozen)}"
    if wait.blocks_loop and block.reason is not Reason.IMPORT:
        advice = "await the async form of this call, or move it off the loop with asyncio.to_thread"
    return Explanation(detail, advice, told.reason, told.peer, told.kind)


class _Parts(NamedTuple):
    what: str
    timeout: object
    check: str
    set_timeout: str
    reason: str
    peer: str | None
    kind: str


def _as_it_is(wait: Wait) -> _Parts:
    block = wait.block
    what = _primitive(block)
    advice = _ADVICE.get(block.reason) or _ADVICE.get(block.kind, _OTHERWISE)
    if wait.own_lock:
        what = "waits for a lock that it holds itself"
    elif block.reason is Reason.EVENT:
        what += " that nobody has set"
    elif block.reason is Reason.SLEEP and wait.inside.retries:
        what += " before it tries a failed call again"
        advice = ("find out why that call keeps failing, and give the retries a limit", "")
    elif block.reason is Reason.CALL:
        what += f" to {block.call}"
    in_framework = wait.inside.function and not block.on and block.reason not in _PLAIN
    if in_framework and block.kind in ("queue", "event", "future"):  # which is not the user's
        advice = (f"find out what {wait.inside.function} waits for", "")
    timeout = _outer_timeout(block) if in_framework else block.timeout
    return _Parts(what, timeout, *advice, block.reason.value, block.peer, block.kind)


def _in_known_library(block: Block, inside: Inside, library: Library) -> _Parts:
    what, joiner = f"waits for {library.waits_for}", "from" if library.kind == "http" else "at"
    if block.reason is Reason.SLEEP and library.kind not in ("lock", "future"):
        what = f"sleeps before it asks again for {library.waits_for}"
    elif block.reason is Reason.CONNECT:
        what, joiner = f"{what}, and is still connecting", "to"
    if peer := block.peer or inside.peer:
        what += f" {joiner} {peer}"
    set_timeout = library.set_timeout
    if inside.caller and library.kind == "http":
        set_timeout += f" ({inside.caller} makes this call, so it may have a setting for that)"
    timeout = inside.timeout or _outer_timeout(block)
    return _Parts(what, timeout, library.check, set_timeout, library.code[0], peer, library.kind)


def _in_unknown_library(block: Block, inside: Inside) -> _Parts:
    package, peer = inside.package, block.peer or inside.peer
    if inside.peer and block.kind != "socket" and block.reason is not Reason.COMPUTING:
        block = replace(
            block, reason=Reason.SOCKET
        )  # whatever it awaits, the bytes come from there
    what = _primitive(replace(block, peer=peer)) if block.kind != "unknown" else "is blocked"
    check = "check that server" if peer else f"find out what this call of {package} waits for"
    if block.reason is Reason.SLEEP:
        what = "polls for something"
    set_timeout = f"look for a timeout among the options of {package}"
    if block.reason is Reason.COMPUTING:
        check, set_timeout = f"see whether {package} was given too much, or raise the budget", ""
    return _Parts(
        what, _outer_timeout(block), check, set_timeout, block.reason.value, peer, block.kind
    )


def _primitive(block: Block) -> str:
    what, joiner = _WAITS[block.reason]
    if block.peer and (template := _WITH_PEER.get(block.reason)):
        return template.format(block.peer)
    return f"{what}{joiner} {block.peer}" if block.peer and joiner else what


def _outer_timeout(block: Block) -> object:
    """A library's inner wait may be one slice of a longer one, or be ended from elsewhere. Only a
    blocking socket's timeout, or a timer around the wait, says how long the whole may take."""
    if block.timeout is True or (block.socket is not None and RealSocket.getblocking(block.socket)):
        return block.timeout
    return ...


def _timeout(timeout: object) -> str:
    if timeout is None:
        return ", and no timeout is set"
    if type(timeout) is int or type(timeout) is float:
        return f", with a timeout of {spoken(timeout)}"
    return "" if timeout is ... else ", with a timeout"


def _died(death: Death) -> str:
    workers = {threading.Thread: f'the thread "{death.name}"', asyncio.Task: "a task"}
    place = f" at {death.place}" if death.place else ""
    who = workers.get(death.worker, "a pool job")
    return f"{who} that could end the wait died of {death.error}{place}"


def _runs(names: Sequence[str]) -> str:
    shown = ", ".join(f'"{name}"' for name in list(dict.fromkeys(names))[:MAX_NAMED])
    return f"{len(names)} run{'s' * (len(names) != 1)} ({shown})" if names else "all its tasks"


def declared(names: str, missing: str | None, elsewhere: bool) -> Explanation:
    """A wait on other steps that the program has declared."""
    detail = f"waits on {names}"
    if missing:
        detail += f", but {missing} has no open step"
    elif elsewhere:
        detail += ", in another process"
    return Explanation(detail, _ADVICE["agent"][0], "declared", names, "agent")


def deadlock_advice(waits: Collection[Wait], kinds: Collection[str]) -> str:
    """`kinds` has each culprit's `blocked_on`."""
    if any(wait.blocks_loop or wait.block.relation == "freezes" for wait in waits):
        return "await the coroutine here, or make this blocking call with asyncio.to_thread"
    for wait in waits:
        if wait.block.reason is Reason.POOL_FULL:
            size = _POOL_SIZES.get(type(wait.block.subject).__module__.partition(".")[0])
            way_out = (
                f"raise {size} above the number of outer jobs"
                if size
                else "give the inner jobs their own"
            )
            return f"don't wait inside a pool on a job of the same pool; {way_out}"
    if any(wait.block.reason is Reason.SEMAPHORE for wait in waits):
        return "don't ask for a permit while holding one; give the inner work its own semaphore"
    if "lock" in kinds and len(kinds) == 1:
        return "don't take a lock that this step already holds, or make it re-entrant"
    if set(kinds) == {"lock"}:
        return "take these locks in the same order everywhere"
    if "lock" in kinds:
        return "release the lock before waiting on another step"
    return "let one of these steps go first without waiting, or give its wait a timeout"


def exit_advice(in_pool: bool) -> str:
    if in_pool:  # a pool's threads can't be daemons
        return "give that call a timeout: Python waits for every job of a thread pool at exit"
    return "stop the thread before main returns, or start it with daemon=True"
