"""Reaches every httpx and httpx2 client, also those that a framework builds out of sight."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import wrapt

from stallwatch.cpython.patches import Patch, replaced
from stallwatch.detectors.scene import Finding, Scene
from stallwatch.engine.hooks import hookimpl
from stallwatch.http import refusals
from stallwatch.model.guard import guarded

LIBRARIES = ("httpx", "httpx2")

_patched: dict[object, ExitStack] | None = None  # by library, while the patch is held


@hookimpl
def stallwatch_prepare(engine: object) -> None:
    _transports.hold(engine)


@hookimpl
def stallwatch_detect(scene: Scene) -> Iterator[Finding]:
    return refusals.findings(scene)


@contextmanager
def _patching() -> Iterator[None]:
    global _patched
    patched: dict[object, ExitStack] = {}
    _patched = patched
    _follow_imports()
    for library in filter(None, map(sys.modules.get, LIBRARIES)):
        _patch(library)
    yield
    _patched = None
    for undo in patched.values():
        undo.close()


_transports = Patch(_patching)


@cache
def _follow_imports() -> None:
    for name in LIBRARIES:
        wrapt.register_post_import_hook(_patch, name)


def _patch(library: Any) -> None:
    if _patched is None or library in _patched:  # httpx2 can stand in for httpx, under both names
        return
    with guarded(f"watching {library.__name__}"):
        from stallwatch.http.transport import async_handler, handler

        undo = _patched[library] = ExitStack()
        for kind, name, wrap in (
            (library.HTTPTransport, "handle_request", handler),
            (library.AsyncHTTPTransport, "handle_async_request", async_handler),
        ):
            undo.enter_context(replaced(kind, name, wrap(library, getattr(kind, name))))
