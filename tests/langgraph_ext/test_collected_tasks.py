"""A step that only collects results is shown at the task that owes it one."""

import asyncio
from typing import TypedDict

import pytest
from langchain_core.runnables import RunnableLambda

from stallwatch import StallError
from support import line_with, scripts
from support.graphs import config, line_of
from support.scripts import ahang, skipping


class State(TypedDict, total=False):
    report: str


async def fetch(page):
    await ahang()


async def events(state):
    async for _ in RunnableLambda(fetch).astream_events(1):
        pass


async def as_completed(state):
    for page in asyncio.as_completed([asyncio.sleep(0), fetch(1)]):
        await page


async def own_queue(state):
    other = asyncio.create_task(fetch(1))
    try:
        await asyncio.Queue().get()  # own queue
    finally:
        other.cancel()


@pytest.mark.parametrize(
    ("node", "kind", "line"),
    [
        (events, "event", line_with("ahang", scripts.__file__)),
        (as_completed, "event", line_with("ahang", scripts.__file__)),
        (own_queue, "queue", line_with("own queue", __file__)),
    ],
)
async def test_only_a_wait_that_the_user_did_not_write_is_looked_behind(watch, node, kind, line):
    with skipping(watch) as skip_ahead, pytest.raises(StallError) as raised:
        await line_of(State, node).ainvoke({}, config(skip_ahead(on_stall="abort")))
    [culprit] = raised.value.incident.culprits
    assert culprit.blocked_on == kind
    assert culprit.where.endswith(line)
