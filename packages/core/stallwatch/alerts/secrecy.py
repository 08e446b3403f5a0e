"""Keeps tokens, and URLs that are as good as tokens, out of logs and messages."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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


def _hold_back(record: logging.LogRecord) -> bool:
    if (held := _held.get()) is not None:
        held.append(record)
    return held is None


@contextmanager
def unlogged() -> Iterator[list[logging.LogRecord]]:
    """What HTTP libraries log in this block goes to the list instead. Other threads log as ever."""
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in _TALKATIVE:
            logging.getLogger(name).addFilter(_hold_back)  # a parent's filter wouldn't see it
    held: list[logging.LogRecord] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


def masked(url: str) -> str:
    """The scheme alone: in an Apprise URL even the host can be a token."""
    scheme = re.match(r"[a-z][a-z0-9+]{0,19}://", url, re.IGNORECASE)
    return f"{scheme[0] if scheme else ''}***"
