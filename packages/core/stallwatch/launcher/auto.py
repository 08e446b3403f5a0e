"""Waits, at next to no cost, for this process to import a framework, and then watches it."""

from __future__ import annotations

import atexit
import os
import sys

from stallwatch.cpython.imports import AfterImport
from stallwatch.launcher import frameworks
from stallwatch.launcher.record import IMPORTED, SAID, Record, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stallwatch.cpython.imports import Callbacks

VARIABLE = "STALLWATCH_AUTO"
_ON, _OFF = ("1", "true", "t", "yes", "y", "on"), ("", "0", "false", "f", "no", "n", "off")
_CORE = "stallwatch.watchdog"  # a program may use `@watched` or a `Watchdog`, with no framework

_finder: AfterImport | None = None
_record = Record(0, "")
_at_start: dict[str, str] = {}  # the environment before the program could change it


def start_if_asked() -> None:
    """Called by `stallwatch.pth`, which Python may read twice."""
    word = os.environ.get(VARIABLE, "").strip().lower()
    if word not in _OFF and _finder is None:
        if word not in _ON:
            say(f"{VARIABLE}: expected 1 or 0, got {word!r}; taking it for 1")
            os.environ[VARIABLE] = "1"  # so that child processes don't say it again
        start(Record.inherited())


def start(record: Record) -> None:
    global _finder, _record
    _record = record
    _at_start.update(os.environ)
    record.add_process()
    if record.path and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=record.add_process)
    if record.pid == os.getpid():
        atexit.register(_conclude)
    if _finder is None:
        _finder = AfterImport(_callbacks)
        sys.meta_path.insert(0, _finder)
    for name in {_CORE} & sys.modules.keys():
        _set_up_core(name)


def _callbacks() -> Callbacks:
    adapted = frameworks.with_adapter()
    packages = {name.partition(".")[0] for name in adapted}
    others = (name for name in frameworks.WITHOUT_ADAPTER if name.partition(".")[0] not in packages)
    return {
        **dict.fromkeys(others, _say_unwatched),
        **dict.fromkeys(adapted, _watch),
        _CORE: _set_up_core,
    }


def _set_up_core(_: str) -> None:
    from stallwatch.model.guard import guarded

    with guarded("setting up the default watchdog"):
        from stallwatch.launcher import defaults

        defaults.set_up(_at_start, on_first_run=_record.watched)


def _watch(module: str) -> None:
    _record.add(IMPORTED, module.partition(".")[0])
    watch_now()


def watch_now() -> None:
    from stallwatch.model.guard import guarded

    with guarded("attaching to the frameworks"):
        __import__(_CORE)  # first, since its callback needs `defaults` whole
        from stallwatch.launcher import defaults

        defaults.watch_frameworks()


def _say_unwatched(module: str) -> None:
    if _record.add(SAID, module):
        say(
            f"{frameworks.WITHOUT_ADAPTER[module]} has no adapter, so its agents are not watched. "
            "Put @stallwatch.watched on the functions that run them."
        )


def _conclude() -> None:
    if _record.pid != os.getpid():  # a forked child
        return
    if hasattr(sys, "last_value"):  # it crashed, and its traceback says why nothing ran
        _record.remove()
    _record.conclude()
