"""`protect`: the limits on one client or transport, with or without a watched run."""

from __future__ import annotations

import sys
from types import MethodType
from typing import Any, TypeVar

from stallwatch.engine.default import HasEngine, engine_of
from stallwatch.http.clients.httpx import async_handler, handler
from stallwatch.http.plugin import PATCHES
from stallwatch.http.rules import Rules, rules_of
from stallwatch.model.http_limits import HttpLimits

T = TypeVar("T")


def protect(client: T, limits: HttpLimits | None = None, *, watchdog: HasEngine | None = None) -> T:
    """Enforce limits on all that an httpx or httpx2 client or transport sends, and return it.

    Without `limits` it gets those of the watchdog, and shares its breakers; if that has none, it
    gets the defaults. The watchdog is the one that reports on the breakers.
    """
    if limits is not None and not isinstance(limits, HttpLimits):
        raise TypeError(f"limits: expected a stallwatch.HttpLimits, got {type(limits).__name__}")
    library, transports = _transports(client)
    engine = None if watchdog is None else engine_of(watchdog)
    shared = rules_of(engine_of(watchdog)) if limits is None else None
    rules = (shared or Rules(limits or HttpLimits())).for_one_client(engine)
    for transport in transports:
        for name in ("httpcore", "httpcore2"):
            PATCHES[name].hold(transport)
        for base, name, wrap in (
            (library.BaseTransport, "handle_request", handler),
            (library.AsyncBaseTransport, "handle_async_request", async_handler),
        ):
            if isinstance(transport, base):
                watched = wrap(library, getattr(type(transport), name), rules)
                setattr(transport, name, MethodType(watched, transport))
    return client


def _transports(client: Any) -> tuple[Any, list[Any]]:
    for library in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
        if isinstance(client, library.Client | library.AsyncClient):
            return library, [client._transport, *filter(None, client._mounts.values())]
        if isinstance(client, library.BaseTransport | library.AsyncBaseTransport):
            return library, [client]
    raise TypeError(
        f"protect takes a client or transport of httpx or httpx2, got {type(client).__name__}; "
        "give an SDK the result as its http_client="
    )
