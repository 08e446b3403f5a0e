"""Keeps urllib3 working if gevent patches the process after an alert channel has loaded it.

urllib3 keeps its own name for `SSLContext`, and the old class can't wrap gevent's sockets. Without
stallwatch the program would have imported urllib3 after the patch, so its own requests are at stake
as well as ours.
"""

from __future__ import annotations

import ssl
import sys

from stallwatch.cpython.loading import after_import


def _rebind(event: object) -> None:
    for name in ("urllib3.util", "urllib3.util.ssl_"):
        kind = getattr(sys.modules.get(name), "SSLContext", None)
        if kind is not ssl.SSLContext and getattr(kind, "__module__", None) == "ssl":
            vars(sys.modules[name])["SSLContext"] = ssl.SSLContext


def keep_urllib3_working() -> None:
    after_import("gevent.events", lambda: sys.modules["gevent.events"].subscribers.append(_rebind))
