"""Runs a function on the gevent hub that a greenlet belongs to."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from stallwatch.cpython.frames import stack_of, top_frames
from stallwatch.cpython.variables import local


def is_greenlet(value: object) -> bool:
    module = sys.modules.get("greenlet")
    return module is not None and issubclass(type(value), module.greenlet)


def call_on_hub(greenlet: Any, call: Callable[[], None]) -> None:
    """From any thread. Nothing happens if no hub is found, as under eventlet."""
    running = (local(stack_of(top)[0], "self") for top in top_frames().values())
    root = _root_of(greenlet)
    for hub in (greenlet.parent, *running):
        if is_greenlet(hub) and hasattr(hub, "loop") and hub.parent is root:
            hub.loop.run_callback_threadsafe(call)
            return


def _root_of(greenlet: Any) -> Any:
    while greenlet.parent is not None:
        greenlet = greenlet.parent
    return greenlet
