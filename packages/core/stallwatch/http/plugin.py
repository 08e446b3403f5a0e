"""Reaches every httpx and httpx2 client, also those that a framework builds out of sight."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stallwatch.engine.hooks import hookimpl
from stallwatch.http import refusals
from stallwatch.model.guard import guarded

if TYPE_CHECKING:
    from stallwatch.detectors.scene import Finding, Scene
    from stallwatch.model.settings import Settings

LIBRARIES = ("httpx", "httpx2")


def plugins(settings: Settings) -> list[object]:
    # Now rather than at the first run, which a run on another thread may overtake.
    _patch_on_import()
    return [sys.modules[__name__]]


@hookimpl
def stallwatch_detect(scene: Scene) -> Iterator[Finding]:
    return refusals.findings(scene)


@functools.cache
def _patch_on_import() -> None:
    with guarded("watching for httpx"):
        import wrapt

        for name in LIBRARIES:
            wrapt.register_post_import_hook(_patch, name)


@functools.cache  # httpx2 can stand in for httpx, under both names
def _patch(library: Any) -> None:
    with guarded(f"watching {library.__name__}"):
        from stallwatch.http.transport import async_handler, handler

        blocking, awaiting = library.HTTPTransport, library.AsyncHTTPTransport
        blocking.handle_request = handler(library, blocking.handle_request)
        awaiting.handle_async_request = async_handler(library, awaiting.handle_async_request)
