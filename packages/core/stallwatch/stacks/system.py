"""What the operating system says about a thread's wait. All but a child's name needs Linux.

This reads files and is slow, so it is asked only about a step that is already in trouble. Of a
child, only the program's name is ever told, since a command line may hold secrets anywhere.
"""

from __future__ import annotations

import os
import re
import stat
import struct
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from stallwatch.cpython.threads import sleep
from stallwatch.cpython.variables import attribute
from stallwatch.cpython.workers import thread_with
from stallwatch.model.lazy import lazy
from stallwatch.stacks.blocks import Block, Reason
from stallwatch.stacks.sockets import address

_SHELLS = ("sh", "bash", "dash", "zsh", "cmd.exe")
_SYSTEM_CALLS = {
    "x86_64": {
        "read": (0, 19, 45, 47), "write": (1, 20, 44, 46), "connect": (42, 43, 288),
        "poll": (7, 271), "epoll": (232, 281), "wait": (61,), "lock": (72, 73), "open": (2, 257),
        "futex": (202,),
    },
    "aarch64": {
        "read": (63, 65, 207, 212), "write": (64, 66, 206, 211), "connect": (202, 203, 242),
        "poll": (73,), "epoll": (22,), "wait": (260,), "lock": (25, 32), "open": (56,),
        "futex": (98,),
    },
}.get(os.uname().machine if sys.platform == "linux" else "", {})  # fmt: skip
_OUTPUTS = {1: "standard output", 2: "standard error"}
_POLLED = struct.Struct("ihh")
_MAX_POLLED = 8
_BETWEEN_POLLS = (0.001, 0.01, 0.1)  # pauses, for a client that polls to be back in its call


def native_id(ident: int) -> int | None:
    thread = thread_with(ident)
    return thread.native_id if thread and sys.platform == "linux" else None


def cpu_time(ident: int) -> float | None:
    """A thread's CPU clock. `pthread_getcpuclockid` can crash on a thread that has ended."""
    with suppress(OSError):
        if native := native_id(ident):
            return time.clock_gettime((~native << 3) | 6)
    return None


def is_runnable(ident: int) -> bool:
    """Whether a thread is on a core, or waits for one."""
    return _system_call(ident) == ["running"]


def _system_call(ident: int) -> list[str]:
    with suppress(OSError):
        return Path(f"/proc/self/task/{native_id(ident)}/syscall").read_text().split()
    return []


def _name_of(words: list[str]) -> str | None:
    if not words or words == ["running"]:
        return "running" if words else None
    return next((name for name, numbers in _SYSTEM_CALLS.items() if int(words[0]) in numbers), None)


def _waits_for_storage(ident: int) -> bool:
    """By the kernel's state for that, or by the function in which it waits for FUSE."""
    task = Path(f"/proc/self/task/{native_id(ident)}")
    with suppress(OSError):
        state = (task / "stat").read_text().rpartition(")")[2].split()[0]
        return state == "D" or (task / "wchan").read_text() == "request_wait_answer"
    return False


class System:
    """Lists processes and sockets at most once."""

    def complete(self, block: Block, thread: int | None) -> Block:
        """Add what the stack doesn't show."""
        with suppress(OSError, ValueError, psutil.Error):
            vague = block.kind in ("unknown", "socket", "subprocess") and block.subject is None
            if vague and thread and not (block.socket or block.pids) and block.reason != Reason.DNS:
                self._add_system_call(block, thread)
            if block.descriptor is not None:
                block.peer = self._peers.get(block.descriptor)
            if block.reason is Reason.CHILD:
                self._add_children(block)
            if block.reason in (Reason.CHILD, Reason.PROCESS_POOL) and block.pids:
                block.peer = _program(block.pids)
        return block

    def _add_system_call(self, block: Block, thread: int) -> None:
        words = _system_call(thread)
        for pause in _BETWEEN_POLLS if block.reason is Reason.SELECT else ():
            if _name_of(words) in ("running", "futex"):  # it has just woken, and wants the GIL
                sleep(pause)
                words = _system_call(thread)
        call, (_, first, second) = _name_of(words), (int(word, 0) for word in words[:3])
        descriptors = _polled(first, second) if call == "poll" else [first]
        if block.kind == "unknown" and _waits_for_storage(thread):  # first: `fstat` would hang too
            block.reason = Reason.DISK
        elif call == "open":
            block.reason = Reason.FIFO
        elif call == "lock":
            block.reason = Reason.FILE_LOCK
        elif call == "epoll" and block.reason is Reason.SELECT:
            # A client's own poller. The socket may serve others too, so only its peer is given.
            watched = re.findall(r"tfd: +(\d+)", Path(f"/proc/self/fdinfo/{first}").read_text())
            if len(peers := {self._peers.get(int(each)) for each in watched} - {None}) == 1:
                block.reason, block.peer, block.timeout = Reason.SOCKET, peers.pop(), ...
        elif call == "wait" and first in self._descendants:
            block.reason, block.pids, block.timeout = Reason.CHILD, [first], None
        elif call in ("read", "write", "connect", "poll"):
            sockets = [each for each in descriptors if stat.S_ISSOCK(os.fstat(each).st_mode)]
            if len(sockets) == 1:
                block.reason = Reason.CONNECT if call == "connect" else Reason.SOCKET
                block.descriptor = sockets[0]
            elif call in ("read", "write") and stat.S_ISCHR(os.fstat(first).st_mode):
                block.reason = Reason.DEVICE
            elif call == "write" and stat.S_ISFIFO(os.fstat(first).st_mode):
                block.reason, block.timeout = Reason.FULL_PIPE, None
                block.peer = _OUTPUTS.get(first)
            elif call == "read" and stat.S_ISFIFO(os.fstat(first).st_mode):
                block.pids = [pid for pid in self._writers_to(first) if pid in self._descendants]
                block.reason, block.timeout = Reason.CHILD if block.pids else Reason.PIPE, None
                block.on_pipe = True

    def _add_children(self, block: Block) -> None:
        if (child := block.subject) is not None:
            pipes = (attribute(child, name) for name in ("stdout", "stderr"))
            open_pipes = [pipe.fileno() for pipe in pipes if pipe and not pipe.closed]
            writers = [pid for each in open_pipes for pid in self._writers_to(each)]
            alive = child.returncode is None and _is_alive(child.pid)
            block.pids = list(dict.fromkeys([child.pid] * alive + writers))
            block.reason = Reason.CHILD if alive else Reason.CHILD_OUTPUT

    def _writers_to(self, descriptor: int) -> list[int]:
        return self._writers.get(f"pipe:[{os.fstat(descriptor).st_ino}]", [])

    @lazy
    def _writers(self) -> dict[str, list[int]]:
        """Each pipe's writers in other processes. A child's child may outlive it."""
        found: dict[str, list[int]] = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                for link in os.scandir(folder / "fd") if int(folder.name) != os.getpid() else ():
                    with suppress(OSError):
                        pipe = os.readlink(link)
                        if pipe.startswith("pipe:") and os.lstat(link).st_mode & stat.S_IWUSR:
                            found.setdefault(pipe, []).append(int(folder.name))
        return found

    @lazy
    def _descendants(self) -> set[int]:
        return {each.pid for each in psutil.Process().children(recursive=True)}

    @lazy
    def _peers(self) -> dict[int, str | None]:
        """Not from a copy of the socket: making one can switch the original to non-blocking."""
        return {each.fd: address(each.raddr) for each in psutil.Process().net_connections()}


def _polled(pointer: int, count: int) -> list[int]:
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        entries = os.pread(memory.fileno(), _POLLED.size * count * (count <= _MAX_POLLED), pointer)
    return [descriptor for descriptor, _, _ in _POLLED.iter_unpack(entries) if descriptor >= 0]


def _is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _program(pids: Sequence[int]) -> str:
    process = psutil.Process(pids[0])
    while process.name() in _SHELLS and (started := process.children()):
        process = started[0]
    others = [str(pid) for pid in pids[1:4] if pid != process.pid] + ["…"] * (len(pids) > 4)
    return f"{process.name()} (pid {', '.join([str(process.pid), *others])})"
