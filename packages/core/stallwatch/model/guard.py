"""Keeps faults of stallwatch, its plugins and its channels out of the watched program."""

from __future__ import annotations

import logging
from collections.abc import MutableMapping
from types import TracebackType
from typing import Any


class _Log(logging.LoggerAdapter[logging.Logger]):
    """By default `dictConfig` disables all older loggers. Only its level may silence this one."""

    def isEnabledFor(self, level: int) -> bool:
        self.logger.disabled = False
        return self.logger.isEnabledFor(level)

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        return msg, kwargs  # the inherited one drops a call's `extra`


log = _Log(logging.getLogger("stallwatch"))

MAX_SAID = 1000
_said: set[object] = set()


def warn_once(message: str, *, key: object = None, error: BaseException | None = None) -> None:
    """Log a warning the first time that it comes up. Past `MAX_SAID` warnings, start afresh."""
    key = key or message
    if key not in _said:
        if len(_said) >= MAX_SAID:
            _said.clear()
        _said.add(key)
        log.warning("stallwatch: %s", message, exc_info=error)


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
    message = f"{doing} failed; the program is not affected"
    warn_once(message, key=(doing, type(error)), error=error)
