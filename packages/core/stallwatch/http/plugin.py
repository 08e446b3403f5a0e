"""Reaches every client of each HTTP library, also those that a framework builds out of sight."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from stallwatch.cpython.patches import LibraryPatch
from stallwatch.detectors.scene import Finding, Scene
from stallwatch.engine.hooks import hookimpl
from stallwatch.http import refusals
from stallwatch.tracking.steps import Step

# A library -> our module for it, which is loaded only if the program uses that library.
_CLIENTS = {
    "httpx": "httpx",
    "httpx2": "httpx",
    "httpcore": "httpcore",
    "httpcore2": "httpcore",
    "aiohttp": "aiohttp",
    "urllib3": "urllib3",
}


def _patched(name: str, library: Any) -> Any:
    return import_module(f"stallwatch.http.clients.{_CLIENTS[name]}").patched(library)


PATCHES = {name: LibraryPatch(name, partial(_patched, name)) for name in _CLIENTS}


@hookimpl
def stallwatch_prepare(engine: object) -> None:
    for patch in PATCHES.values():
        patch.hold(engine)


@hookimpl
def stallwatch_detect(scene: Scene) -> Iterator[Finding]:
    return refusals.findings(scene)


@hookimpl
def stallwatch_opened(steps: Sequence[Step]) -> None:
    refusals.note_incident(steps)
