"""The hangs that `stallwatch demo` shows, in plain Python.

An adapter's `demo` module has the same hang on its framework, which is shown if that is installed.
"""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx

from stallwatch import Watchdog
from stallwatch.tracking.calls import Call

MODULES = ["api", "billing", "core", "db", "web"]


def charge_card(amount: int) -> str:
    """Charge the customer's card."""
    replies: queue.Queue[str] = queue.Queue()
    return replies.get()


def answer_to(tool_result: str) -> str:
    """The part of the model."""
    is_note = tool_result.startswith("[stallwatch]")
    return "The payment is unconfirmed; please check your statement." if is_note else "It is paid."


def hung_tool(watchdog: Watchdog) -> str:
    with watchdog.run("billing") as run:
        step = run.step("charge_card", agent="clerk", kind="tool")
        step.origin = call = Call()
        call.answers_model = True
        return answer_to(step.call(charge_card, 30))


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
