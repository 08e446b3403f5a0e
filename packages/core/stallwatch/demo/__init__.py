"""The hangs that `stallwatch demo` shows, in plain Python.

An adapter's `demo` module has the same hang on its framework, which is shown if that is installed.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx

from stallwatch import Watchdog

MODULES = ["api", "billing", "core", "db", "web"]


def silent_model(watchdog: Watchdog, url: str) -> None:
    with watchdog.run("research") as run, run.step("ask", agent="analyst"):
        httpx.post(f"{url}/chat/completions", json={"model": "demo"}, timeout=None)


def reviewer() -> Callable[[str], str]:
    """A worker that hangs the first time that it gets "billing"."""
    index_ready, tried = threading.Event(), set()

    def review(module: str) -> str:
        if module == "billing" and module not in tried:
            tried.add(module)
            index_ready.wait()
        return module

    return review


def five_workers(watchdog: Watchdog) -> list[str]:
    review = reviewer()
    with watchdog.run("code-review") as run, ThreadPoolExecutor() as pool:
        jobs = [pool.submit(run.step("review", input=m).call, review, m) for m in MODULES]
        return [job.result() for job in jobs]


async def writer_and_critic(watchdog: Watchdog) -> None:
    draft, notes = asyncio.Lock(), asyncio.Lock()

    async def work(mine: asyncio.Lock, theirs: asyncio.Lock) -> None:
        async with mine:
            await asyncio.sleep(0.1)
            async with theirs:
                pass

    with watchdog.run("essay") as run:
        writer = run.step("writer").acall(work, draft, notes)
        await asyncio.gather(writer, run.step("critic").acall(work, notes, draft))
