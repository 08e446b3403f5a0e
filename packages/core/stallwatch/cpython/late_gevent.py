"""Keeps the alert channels working under gevent, also if it patches the process after they load.

urllib3 keeps its own name for `SSLContext`, and the old class can't wrap gevent's sockets. Without
stallwatch the program would have imported urllib3 after the patch, so its own requests are at stake
as well as ours.
"""

from __future__ import annotations

import ssl
import sys

from stallwatch.cpython.loading import after_import
from stallwatch.model.guard import guarded


def _rebind(event: object) -> None:
    for name in ("urllib3.util", "urllib3.util.ssl_"):
        kind = getattr(sys.modules.get(name), "SSLContext", None)
        if kind is not ssl.SSLContext and getattr(kind, "__module__", None) == "ssl":
            vars(sys.modules[name])["SSLContext"] = ssl.SSLContext


def keep_urllib3_working() -> None:
    after_import("gevent.events", lambda: sys.modules["gevent.events"].subscribers.append(_rebind))


def _load_hub(event: object = None) -> None:
    with guarded("loading gevent's hub"):
        for part in ("loop", "threadpool", "resolver", "format_context"):
            getattr(sys.modules["gevent"].config, part)


def _follow_patches() -> None:
    if _load_hub not in (subscribers := sys.modules["gevent.events"].subscribers):
        subscribers.append(_load_hub)
    if getattr(sys.modules.get("gevent.monkey"), "saved", None):
        _load_hub()


def load_hub_beforehand() -> None:
    """Each of our threads gets a hub at its first request. Two that both imported the hub's parts
    would deadlock, since gevent's import locks are not made for real threads."""
    after_import("gevent.events", _follow_patches)
