"""Lets one-time setup touch files on an event loop's thread, where `blockbuster` forbids that.

`langgraph dev` uses that library, which raises from `os.stat`, SQLite and the like whenever the
thread has a running loop. A program's first run starts on that loop, and sets its watchdog up.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def setting_up() -> Iterator[None]:
    """For a block with no `await` in it. Also a decorator."""
    loop = asyncio._get_running_loop() if "blockbuster" in sys.modules else None
    if loop is None:
        yield
        return
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
