"""A checkpointer holds its lock while `list()` is looped over, so using it in the loop hangs."""

import asyncio
import threading

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph

from support import until

CONFIG = {"configurable": {"thread_id": "1"}}


def graph_with(saver):
    return StateGraph(dict).add_node("a", lambda _: {}).add_edge(START, "a").compile(saver)


def assert_proved(dog):
    [incident] = dog.opened
    assert incident.kind == "deadlock"
    assert incident.culprits[0].detail.startswith("waits for a lock that it holds itself, inside")


def test_a_thread_that_uses_the_checkpointer_inside_its_list_is_deadlocked(simulate):
    def prune():
        for item in saver.list(CONFIG):
            saver.get_tuple(item.config)

    dog = simulate(stall_after="1000h")
    with SqliteSaver.from_conn_string(":memory:") as saver:
        graph_with(saver).invoke({"x": 1}, CONFIG)
        threading.Thread(target=dog.run("r").call, args=[prune], daemon=True).start()
        until(lambda: dog.advance(1) or dog.opened)
    assert_proved(dog)


async def test_a_task_that_uses_the_checkpointer_inside_its_list_is_deadlocked(simulate):
    async def prune():
        async for item in saver.alist(CONFIG):
            await saver.aget_tuple(item.config)

    dog = simulate(stall_after="1000h")
    async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
        await graph_with(saver).ainvoke({"x": 1}, CONFIG)
        task = asyncio.create_task(dog.run("r").acall(prune))
        await asyncio.to_thread(until, lambda: dog.advance(1) or dog.opened)
        task.cancel()
        await asyncio.wait([task])
    assert_proved(dog)
