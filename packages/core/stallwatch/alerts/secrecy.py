"""Keeps tokens, and URLs that are as good as tokens, out of logs and messages."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from stallwatch.cpython.threads import RLock

# These log the URLs, and some the bodies, of their requests.
_TALKATIVE = (
    "httpx",
    "httpcore",
    "apprise",
    "urllib3",
    "requests",
    "oauthlib",
    "requests_oauthlib",
)
_held: ContextVar[list[logging.LogRecord] | None] = ContextVar("stallwatch_held", default=None)
# By pid, since a fork may come in the middle of a block.
_locks: defaultdict[int, threading.RLock] = defaultdict(RLock)
_blocks: Counter[int] = Counter()


def _hold_back(record: logging.LogRecord) -> bool:
    if (held := _held.get()) is not None:
        held.append(record)
    return held is None


@contextmanager
def unlogged() -> Iterator[list[logging.LogRecord]]:
    """What HTTP libraries log in this block goes to the list instead. Other threads log as ever."""
    held: list[logging.LogRecord] = []
    token, process = _held.set(held), os.getpid()
    with _locks[process]:
        _blocks[process] += 1
        for logger in _talkative():
            logger.addFilter(_hold_back)  # a parent's filter wouldn't see it
    try:
        yield held
    finally:
        _held.reset(token)
        with _locks[process]:
            _blocks[process] -= 1
            for logger in () if _blocks[process] else _talkative():
                # A new list, since another thread may be going through the old one.
                logger.filters = [each for each in logger.filters if each is not _hold_back]


def _talkative() -> list[logging.Logger]:
    names = list(logging.root.manager.loggerDict)
    return [logging.getLogger(name) for name in names if name.partition(".")[0] in _TALKATIVE]


def masked(url: str) -> str:
    """The scheme alone: in an Apprise URL even the host can be a token."""
    scheme = re.match(r"[a-z][a-z0-9+]{0,19}://", url, re.IGNORECASE)
    return f"{scheme[0] if scheme else ''}***"
