"""Keeps faults of stallwatch, its plugins and its channels out of the watched program."""

from __future__ import annotations

import logging
import os
from collections.abc import MutableMapping
from traceback import walk_tb
from types import TracebackType
from typing import Any

NAME = "stallwatch"
MAX_SAID = 1000
MAX_PLACES = 8


class _Log(logging.LoggerAdapter[logging.Logger]):
    """The logger `stallwatch`, without creating it.

    By default `dictConfig` disables every logger that exists, and a program that has never heard
    of ours must not lose its alerts that way. Once the program has made the logger, all that it
    sets there holds, `disabled` too.
    """

    def __init__(self) -> None:
        pass

    @property
    def logger(self) -> logging.Logger:  # type: ignore[override]
        if NAME in logging.root.manager.loggerDict:
            return logging.getLogger(NAME)
        unlisted = logging.Logger(NAME)
        unlisted.parent = logging.root
        return unlisted

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        return msg, kwargs  # the inherited one drops a call's `extra`


log = _Log()
_said: set[object] = set()


def warn_once(message: str, *, key: object = None) -> None:
    """Log a warning the first time that it comes up. Past `MAX_SAID` warnings, start afresh."""
    key = key or message
    if key not in _said:
        if len(_said) >= MAX_SAID:
            _said.clear()
        _said.add(key)
        try:  # noqa: SIM105
            log.warning("stallwatch: %s", message)
        except Exception:
            pass  # the program's filter or handler is broken, and there is nowhere to say so


class guarded:
    """`with guarded("reading a stack"):` logs an exception once and carries on after the block."""

    __slots__ = ("doing",)

    def __init__(self, doing: str) -> None:
        self.doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        fault(self.doing, error)
        return True


def fault(doing: str, error: BaseException) -> None:
    if (key := (doing, type(error))) not in _said:
        warn_once(f"{doing} failed; the program is not affected: {described(error)}", key=key)


def described(error: BaseException) -> str:
    """An exception's type and places. Its message may quote a prompt, so it is never shown."""
    known = isinstance(error, OSError) and type(error.errno) is int
    reason = f" ({os.strerror(error.errno)})" if known else ""  # type: ignore[attr-defined]
    places = [
        f"\n  at {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in walk_tb(error.__traceback__)
    ]
    return f"{type(error).__name__}{reason}{''.join(places[-MAX_PLACES:])}"
