"""Frames: whose code they run, and where."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import pairwise, takewhile
from pathlib import PurePath
from types import FrameType, FunctionType, MethodType, ModuleType

from stallwatch.cpython.collector import collector_paused
from stallwatch.cpython.threads import real_ident
from stallwatch.cpython.variables import is_a

_DEBUGGER_STOPS = frozenset({"interaction", "do_wait_suspend", "_do_wait_suspend"})
_DEBUGGERS = ("bdb", "pydevd")


def top_frames() -> dict[int, FrameType]:
    """Each other thread's innermost frame.

    The caller's own would make a cycle with this dict, and keep all the frames, and with them the
    variables of functions that have long returned, until the collector runs.
    """
    with collector_paused():
        tops = sys._current_frames()
        tops.pop(real_ident(), None)
    return tops


def stack_of(top: FrameType | None, most: int = sys.maxsize) -> list[FrameType]:
    """Outermost first. The only safe way down another thread's stack."""
    frames: list[FrameType] = []
    with collector_paused():
        while top is not None and len(frames) < most:
            frames.append(top)
            top = top.f_back
    return frames[::-1]


def own_stack() -> list[FrameType]:
    """The frames around the caller, outermost first. It takes no lock, so a step may ask for it.

    With the caller's own, a variable that holds the list would keep them all alive in a cycle.
    """
    frames = []
    frame = sys._getframe(1)
    while (outer := frame.f_back) is not None:
        frames.append(frame := outer)
    return frames[::-1]


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name.removeprefix("__patched_module_") if type(name) is str else ""  # eventlet's copies


def package_of(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]


def function_of(frame: FrameType) -> str:
    return f"{module_of(frame)}.{frame.f_code.co_qualname}"


def is_ours(frame: FrameType) -> bool:
    return _is_our_module(module_of(frame))


def _is_our_module(module: str) -> bool:
    return module.partition(".")[0] in _OUR_PACKAGES and ".demo" not in module


_OUR_PACKAGES = {"stallwatch"}


def count_as_ours(package: str) -> None:
    """An adapter's frames are never the user's, wherever it is installed."""
    _OUR_PACKAGES.add(package.partition(".")[0])


# Agent frameworks and their add-ons, by how their packages' names start.
_FRAMEWORKS = (
    "langgraph", "langchain", "langmem", "deepagents", "trustcall", "crewai", "autogen", "ag2",
    "agent_framework", "stallwatch",
)  # fmt: skip
# Libraries that only pass a call on. No wait is their doing, and none is an application.
_PLUMBING = {
    "anyio", "backoff", "gevent", "eventlet", "nest_asyncio", "pydantic", "tenacity", "uvloop",
    "wrapt", "pytest", "_pytest", "pytest_asyncio", "pluggy",
    "agentops", "braintrust", "ddtrace", "langfuse", "langsmith", "logfire", "mlflow", "newrelic",
    "openinference", "opentelemetry", "opik", "sentry_sdk", "traceloop", "weave",
}  # fmt: skip
_application: set[str] = set()  # its packages that are installed like libraries
_examined: set[str] = set()  # modules


def is_framework(package: str) -> bool:
    return package.startswith(_FRAMEWORKS)


def is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if _is_installed(file):
        package = package_of(frame)  # of our own packages, the demos stand for a user's code
        return (package in _application or package in _OUR_PACKAGES) and not is_ours(frame)
    return not is_ours(frame) and not (file.startswith("<") and _is_generated(frame))


# Whether this process is a `python -c` program that a library has written, to run its own code.
_IN_RUNNER = any(
    flag == "-c" and ("crewai_cli" in source or source.startswith("from multiprocessing."))
    for flag, source in pairwise(sys.orig_argv)
)


def _is_generated(frame: FrameType) -> bool:
    """Whether code that has no file is a library's, as are SQLAlchemy's method wrappers."""
    if (name := module_of(frame)) == "__main__":
        return _IN_RUNNER
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return type(file) is str and _is_installed(file)


def is_third_party(frame: FrameType) -> bool:
    """Whether it runs a library that does work of its own."""
    package = package_of(frame)
    known = package in sys.stdlib_module_names or package in _PLUMBING or package == "__main__"
    return not known and not is_ours(frame) and not is_users(frame)


def note_application(frames: Iterable[FrameType]) -> None:
    """Tell an installed application from the libraries beside it, by the frames that it runs.

    It is the package that builds on an agent framework, or on stallwatch, and is no part of one.
    """
    for frame in frames:
        if (module := module_of(frame)) not in _examined:
            _examined.add(module)
            spec = frame.f_globals.get("__spec__") if module == "__main__" else None
            package = getattr(spec, "name", module).partition(".")[0]
            is_command = os.path.dirname(frame.f_code.co_filename) == _COMMANDS  # a tool's stub
            if is_command or _is_no_application(package):
                continue
            values = list(frame.f_globals.values())
            if _is_installed(frame.f_code.co_filename) and any(map(_is_from_framework, values)):
                _application.update({package, package_of(frame)})


def _is_no_application(package: str) -> bool:
    return package in sys.stdlib_module_names or package in _PLUMBING or is_framework(package)


def _is_from_framework(value: object) -> bool:
    if type(value) is ModuleType:
        home = vars(value).get("__name__")
    elif type(value) is FunctionType:
        home = value.__module__
    else:
        home = type.__getattribute__(value if is_a(value, type) else type(value), "__dict__").get(
            "__module__"
        )
    return type(home) is str and is_framework(home)


def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    if sys.prefix != sys.base_prefix:
        folders.append(paths["scripts"])
    folders += [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)]
    return tuple(sorted({os.path.join(folder, "") for folder in folders}, key=len, reverse=True))


_LIBRARY_FOLDERS = _library_folders()  # now, as `sysconfig` imports a module for it
_COMMANDS = sysconfig.get_path("scripts")


@lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    return file.startswith(("<frozen", *_LIBRARY_FOLDERS)) or "site-packages" in file


@lru_cache(maxsize=4096)
def _short(file: str) -> str:
    """A file's name without the parts that say whose machine it is on."""
    path = PurePath(file)
    if "site-packages" in path.parts:
        return path.as_posix().rpartition("site-packages/")[2]
    for folder in (*_LIBRARY_FOLDERS, *filter(None, sys.path[:1]), _START_FOLDER):
        if path.is_relative_to(folder):
            return path.relative_to(folder).as_posix()
    return path.name


try:
    _START_FOLDER = os.getcwd()
except OSError:
    _START_FOLDER = os.devnull


def line_of(frame: FrameType) -> str:
    return f"{_short(frame.f_code.co_filename)}:{frame.f_lineno}"


def defined_at(function: object) -> str | None:
    """The first line of a function, under any decorators, if it is the user's."""
    function = function.func if is_a(function, partial) else function
    function = function.__func__ if is_a(function, MethodType) else function
    while is_a(function, FunctionType) and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    if not is_a(function, FunctionType):
        return None
    code, package = function.__code__, (function.__module__ or "").partition(".")[0]
    if package in _OUR_PACKAGES or (
        _is_installed(code.co_filename) and package not in _application
    ):
        return None
    return f"{_short(code.co_filename)}:{code.co_firstlineno}"


def innermost_own_line(frame: FrameType | None) -> str | None:
    while frame is not None:
        if not _is_never_users(frame.f_code.co_filename, module_of(frame)):
            note_application([frame])
            if is_users(frame):
                return line_of(frame)
        frame = frame.f_back
    return None


@lru_cache(maxsize=4096)
def _is_never_users(file: str, module: str) -> bool:
    package = module.partition(".")[0]
    if package in _OUR_PACKAGES:
        return _is_our_module(module)
    return _is_installed(file) and _is_no_application(package)


def is_called_by_user(frame: FrameType | None) -> bool:
    """Whether the user's code has made a call itself, and no library on its behalf."""
    while frame is not None:
        note_application([frame])
        if is_users(frame) or is_third_party(frame):
            return is_users(frame)
        frame = frame.f_back
    return False


def calling_line() -> str | None:
    """The user's line that has led to this call."""
    return innermost_own_line(sys._getframe(1))


def is_importing(frames: list[FrameType]) -> bool:
    """Whether the innermost call that the user's code made is loading a module."""
    inner = takewhile(lambda frame: not is_users(frame), reversed(frames))
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in inner)


def stopped_in_debugger() -> bool:
    """Whether pdb, one of its kin or an IDE's debugger is holding a thread at a breakpoint."""
    if not any(name in sys.modules for name in _DEBUGGERS):
        return False
    return any(
        frame.f_code.co_name in _DEBUGGER_STOPS
        and any(name in module_of(frame) for name in ("pdb", "pudb", "pydevd", "debugger"))
        for top in top_frames().values()
        for frame in stack_of(top, 24)
    )
