"""What the stack readers return. It is data only: diagnosis words it, and recovery acts on it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from socket import socket as Socket
from types import FrameType
from typing import Any, Literal

from stallwatch.cpython.frames import is_users

# Whatever can be waited for: a thread (by its ident), a suspended greenlet, an asyncio task, or a
# future of either kind.
Actor = Hashable


class Reason(StrEnum):
    """Why an actor isn't moving. An incident gives it as a culprit's `reason`."""

    UNKNOWN = auto()
    CALL = auto()  # into C, of which only the name is known
    READY = auto()  # a task that its loop is about to run
    COMPUTING = auto()
    IMPORT = auto()
    SLEEP = auto()
    LOCK = auto()
    SEMAPHORE = auto()
    PROCESS_LOCK = auto()  # a lock or semaphore of `multiprocessing`
    FILE_LOCK = auto()
    SQLITE = auto()
    EVENT = auto()
    CONDITION = auto()
    BARRIER = auto()
    QUEUE_GET = auto()
    QUEUE_PUT = auto()
    QUEUE_JOIN = auto()
    FUTURE = auto()
    FUTURES = auto()
    POOL_JOB = auto()
    POOL_FULL = auto()  # the job is queued, and every thread of its pool is taken
    IDLE_LOOP = auto()  # a thread inside `asyncio.run`
    BLOCKED_LOOP = auto()  # a task whose loop is kept from running it
    UNSTARTED = auto()  # a coroutine that was handed to such a loop
    REPLY = auto()  # a future that a step's end completes
    THREAD = auto()
    CHILD = auto()
    CHILD_OUTPUT = auto()  # the child has ended, but what it started holds its pipe open
    PROCESS_POOL = auto()
    PIPE = auto()
    FULL_PIPE = auto()
    FIFO = auto()  # opening one
    DEVICE = auto()
    DISK = auto()
    SOCKET = auto()
    CONNECT = auto()
    DNS = auto()
    SELECT = auto()
    STDIN = auto()
    PASSWORD = auto()


_KINDS = {
    "cpu": [Reason.COMPUTING],
    "sleep": [Reason.SLEEP],
    "lock": [Reason.LOCK, Reason.SEMAPHORE, Reason.PROCESS_LOCK, Reason.FILE_LOCK, Reason.SQLITE],
    "event": [Reason.EVENT, Reason.CONDITION, Reason.BARRIER],
    "queue": [Reason.QUEUE_GET, Reason.QUEUE_PUT, Reason.QUEUE_JOIN],
    "future": [
        Reason.FUTURE, Reason.FUTURES, Reason.POOL_JOB, Reason.POOL_FULL, Reason.IDLE_LOOP,
        Reason.UNSTARTED,
    ],
    "agent": [Reason.REPLY],
    "thread": [Reason.THREAD],
    "subprocess": [
        Reason.CHILD, Reason.CHILD_OUTPUT, Reason.PROCESS_POOL, Reason.PIPE, Reason.FULL_PIPE,
    ],
    "file": [Reason.FIFO, Reason.DEVICE, Reason.DISK],
    "socket": [Reason.SOCKET, Reason.CONNECT, Reason.DNS, Reason.SELECT],
    "stdin": [Reason.STDIN, Reason.PASSWORD],
}  # fmt: skip
_KIND_OF = {reason: kind for kind, reasons in _KINDS.items() for reason in reasons}


@dataclass(slots=True)
class Block:
    """What an actor waits for."""

    reason: Reason = Reason.UNKNOWN
    timeout: object = ...  # seconds, True for some, None for none, or ... if it isn't known
    subject: Any = None  # the lock, queue, event, future, pool, loop, `Popen` or SQLite connection
    on: Sequence[Actor] = ()  # who can end the wait
    any: bool = False  # one of them is enough
    # They work for the waiter, or for others too, or hold what it wants, or hold up its loop.
    relation: Literal["works", "shared", "holds", "freezes"] = "works"
    peer: str | None = None  # "host:port", a child's program, or a thread's name
    call: str | None = None  # the C function that it is inside, as "module.Class.method"

    socket: Socket | None = None
    descriptor: int | None = None  # of a socket that C code has opened
    pids: Sequence[int] = ()  # the children, and whoever else holds their output open
    on_pipe: bool = False  # it reads from a child or writes to one, and doesn't wait for its end

    @property
    def kind(self) -> str:
        """An incident's `blocked_on`."""
        return _KIND_OF.get(self.reason, "unknown")

    @property
    def timed(self) -> bool:
        return self.timeout is not None and self.timeout is not ...


@dataclass(slots=True)
class Sighting:
    """One actor at one moment.

    A frame that is held keeps its variables alive after its function has returned, so a sighting
    must not outlast the look that made it. `position` may.
    """

    actor: Actor
    frames: list[FrameType] = field(default_factory=list)  # outermost first
    block: Block = field(default_factory=Block)
    thread: int | None = None  # set if the frames are running on a thread, rather than suspended
    position: object = None  # equal in two sightings only if it hasn't moved


def library_tail(frames: list[FrameType]) -> list[FrameType]:
    """The frames inside the innermost call that the user's code made, outermost first."""
    start = len(frames)
    while start and not is_users(frames[start - 1]):
        start -= 1
    return frames[start:]
