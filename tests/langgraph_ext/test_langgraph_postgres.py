"""A real Postgres as the checkpointer and the store, with a table that somebody else has locked."""

from contextlib import contextmanager

import pytest
from langgraph.config import get_store

from stallwatch import StallError
from support.graphs import config, line_of
from support.postgres import postgres  # noqa: F401

savers = pytest.importorskip("langgraph.checkpoint.postgres")
stores = pytest.importorskip("langgraph.store.postgres.aio")
psycopg = pytest.importorskip("psycopg")


@pytest.fixture
def locked(postgres):  # noqa: F811
    @contextmanager
    def lock(table):
        with psycopg.connect(postgres.dsn) as other:
            other.execute(f"lock table {table}")
            with pytest.raises(StallError) as stopped:
                yield
        [lock.culprit] = stopped.value.incident.culprits
        assert lock.culprit.peer.endswith(f":{postgres.port}")
        assert "Postgres" in lock.culprit.detail
        assert "hunter2" not in stopped.value.incident.to_json()

    lock.dsn = postgres.dsn
    return lock


def test_a_checkpoint_read_names_the_server(watch, locked):
    options = config(watch(stall_after=3, on_stall="abort"), configurable={"thread_id": "1"})
    with savers.PostgresSaver.from_conn_string(locked.dsn) as saver:
        saver.setup()
        with locked("checkpoints"):
            line_of(dict, ("node", lambda _: {}), checkpointer=saver).invoke({}, options)
    assert locked.culprit.path == ["LangGraph", "checkpoint read"]


async def test_an_async_store_names_the_server_and_serves_the_next_run(watch, locked):
    async def remember(state):
        await get_store().aput(("notes",), "key", {"value": 1})

    async with stores.AsyncPostgresStore.from_conn_string(locked.dsn) as store:
        await store.setup()
        graph = line_of(dict, remember, store=store)
        with locked("store"):
            await graph.ainvoke({}, config(watch(stall_after=3, on_stall="abort")))
        await graph.ainvoke({})
    assert locked.culprit.path == ["LangGraph", "remember", "store write"]
    assert "test_langgraph_postgres.py" in locked.culprit.where


async def test_a_stopped_async_query_is_cancelled_on_the_server(watch, locked):
    rolled_back = []

    async def write(state):
        try:
            await connection.execute("insert into mails values (1)")
        except Exception:
            rolled_back.append(True)
            raise

    async with await psycopg.AsyncConnection.connect(locked.dsn, autocommit=True) as connection:
        await connection.execute("create table mails (n int)")
        with locked("mails"):
            await line_of(dict, write).ainvoke({}, config(watch(stall_after=3, on_stall="abort")))
        assert await (await connection.execute("select * from mails")).fetchall() == []
    assert rolled_back
