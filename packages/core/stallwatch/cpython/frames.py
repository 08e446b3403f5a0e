"""Frames: whose code they run, and where."""

from __future__ import annotations

import gc
import os
import site
import sys
import sysconfig
import threading
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import PurePath
from types import FrameType
from typing import Any, TypeGuard, TypeVar

T = TypeVar("T")

_collector = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_collector.acquire,
        after_in_parent=_collector.release,
        after_in_child=_collector.release,
    )

_DEBUGGER_STOPS = frozenset({"interaction", "do_wait_suspend", "_do_wait_suspend"})
_DEBUGGERS = ("bdb", "pydevd")


def is_a(value: object, kind: type[T]) -> TypeGuard[T]:
    """`isinstance` that never asks the object, whose `__class__` may be a property."""
    return issubclass(type(value), kind)


def top_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame.

    Before 3.12 the collector can run inside `sys._current_frames`, which holds the lock that
    threads need to start and end. That freezes the whole process.
    """
    if sys.version_info >= (3, 12):
        return sys._current_frames()
    with _collector:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if collecting:
                gc.enable()


def stack_of(top: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    frames = []
    while top is not None:
        frames.append(top)
        top = top.f_back
    return frames[::-1]


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else ""


def function_of(frame: FrameType) -> str:
    return f"{module_of(frame)}.{frame.f_code.co_qualname}"


def local(frame: FrameType, name: str) -> Any:
    return frame.f_locals.get(name)


def is_ours(frame: FrameType) -> bool:
    module = module_of(frame)
    return module.partition(".")[0] in _OUR_PACKAGES and ".demo" not in module


_OUR_PACKAGES = {"stallwatch"}


def count_as_ours(package: str) -> None:
    """An adapter's frames are never the user's, wherever it is installed."""
    _OUR_PACKAGES.add(package.partition(".")[0])


def is_users(frame: FrameType) -> bool:
    if is_ours(frame):
        return False
    if not _is_installed(frame.f_code.co_filename):
        return True
    # An application can be installed too, and started with `python -m`.
    main = getattr(sys.modules.get("__main__"), "__package__", None) or "__main__"
    package = module_of(frame).partition(".")[0]
    return package == main.partition(".")[0] and package not in ("pytest", "unittest")


@cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    if sys.prefix != sys.base_prefix:
        folders.append(paths["scripts"])
    folders += [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)]
    return tuple(sorted({os.path.join(folder, "") for folder in folders}, key=len, reverse=True))


@lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    return file.startswith(("<frozen", *_library_folders())) or "site-packages" in file


@lru_cache(maxsize=4096)
def _short(file: str) -> str:
    """A file's name without the parts that say whose machine it is on."""
    path = PurePath(file)
    for folder in (*_library_folders(), *filter(None, sys.path[:1]), _START_FOLDER):
        if path.is_relative_to(folder):
            return path.relative_to(folder).as_posix()
    return path.name


try:
    _START_FOLDER = os.getcwd()
except OSError:
    _START_FOLDER = os.devnull


def line_of(frame: FrameType) -> str:
    return f"{_short(frame.f_code.co_filename)}:{frame.f_lineno}"


def innermost_own_line(frame: FrameType | None) -> str | None:
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return None if frame is None else line_of(frame)


def is_importing(frames: list[FrameType]) -> bool:
    """Whether the innermost call that the user's code made is loading a module."""
    inner = takewhile(lambda frame: not is_users(frame), reversed(frames))
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in inner)


def stopped_in_debugger() -> bool:
    """Whether pdb, one of its kin or an IDE's debugger is holding a thread at a breakpoint."""
    if not any(name in sys.modules for name in _DEBUGGERS):
        return False
    for top in top_frames().values():
        frame: FrameType | None = top
        for _ in range(24):
            if frame is None:
                break
            if frame.f_code.co_name in _DEBUGGER_STOPS and any(
                name in module_of(frame) for name in ("pdb", "pudb", "pydevd", "debugger")
            ):
                return True
            frame = frame.f_back
    return False
