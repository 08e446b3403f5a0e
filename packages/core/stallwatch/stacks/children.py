"""Waits on a child process. Of the child, only the program's name is ever told."""

from __future__ import annotations

import os
import platform
import stat
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from stallwatch.stacks.blocks import Block

_SHELLS = ("sh", "bash", "dash", "zsh", "cmd.exe")
_READ, _WAIT = {"x86_64": ("0", "61"), "aarch64": ("63", "260")}.get(platform.machine(), ("", ""))


def child_block(child: subprocess.Popen[Any], timeout: object) -> Block:
    def kill() -> None:
        pipes = [pipe for pipe in (child.stdout, child.stderr) if pipe and not pipe.closed]
        writers = _writers([pipe.fileno() for pipe in pipes])
        kill_trees([child.pid, *writers] if child.returncode is None else writers)

    return Block("subprocess", _waiting_on(child.pid), timeout, child, wake=kill)


def processes_block(pids: list[int], timeout: object = None) -> Block:
    return Block("subprocess", _waiting_on(pids[0]), timeout, wake=lambda: kill_trees(pids))


def kernel_block(native_id: int | None) -> Block | None:
    """On Linux, a wait for a child or on its pipe, whichever way the line was written."""
    with suppress(OSError, ValueError, psutil.Error):
        call, first, *_ = Path(f"/proc/self/task/{native_id}/syscall").read_text().split()
        number = int(first, 16)
        awaited = _writers([number]) if call == _READ else [number] * (call == _WAIT)
        children = {each.pid for each in psutil.Process().children(True)} if awaited else set()
        if mine := [pid for pid in awaited if pid in children]:
            return processes_block(mine)
    return None


def _waiting_on(pid: int) -> str:
    """The name is the system's, since a command line is free to hold secrets anywhere."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            while process.name() in _SHELLS and (started := process.children()):
                process = started[0]
            return f"waits on the child process {process.name()} (pid {process.pid})"
    return "waits on a child process that has ended, but what that started holds its output open"


def _writers(descriptors: list[int]) -> list[int]:
    """On Linux, the processes that hold the child's output open, though it may have left them."""
    pipes = {f"pipe:[{os.fstat(descriptor).st_ino}]" for descriptor in descriptors}
    found = []
    for folder in Path("/proc").glob("[0-9]*") if pipes else ():
        with suppress(OSError):
            for link in (folder / "fd").iterdir():
                if os.readlink(link) in pipes and link.lstat().st_mode & stat.S_IWUSR:
                    found.append(int(folder.name))
    return [pid for pid in found if pid != os.getpid()]


def kill_trees(pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            for each in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    each.kill()
