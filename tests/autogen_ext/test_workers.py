"""A host and a client in this process, and two real workers, on loopback."""

import asyncio
import os
import signal

import pytest
from autogen_core import TopicId, TypeSubscription, try_get_known_serializers_for_type
from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime, GrpcWorkerAgentRuntimeHost

from stallwatch import StallError
from stallwatch_autogen import watch as watched
from support import free_port, until
from support.stores import fleet, place  # noqa: F401
from support.teams import USER_ID, Acting, Text, agent_id, forever

WORKER = """
    import asyncio, sys
    from dataclasses import dataclass

    from autogen_core import AgentId, MessageContext, RoutedAgent, rpc
    from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime

    import stallwatch
    from stallwatch_autogen import watch

    @dataclass
    class Text:
        content: str

    lock = asyncio.Lock()

    async def trade(agent, message, partner):
        async with lock:
            await asyncio.sleep(0.5)
            return await agent.send_message(Text("lend"), AgentId(partner, agent.id.key))

    class Writer(RoutedAgent):
        @rpc
        async def handle(self, message: Text, ctx: MessageContext) -> Text:
            critic = AgentId("critic", self.id.key)
            if message.content == "unlocked":
                return await self.send_message(Text("review"), critic)
            if message.content in ("trade", "lend"):
                return await trade(self, message, "critic")
            if message.content == "timed":
                async with lock:
                    review = asyncio.create_task(self.send_message(Text("review"), critic))
                    await asyncio.wait([review], timeout=3)
                return Text("unreviewed")
            async with lock:
                if message.content == "locked":
                    return await self.send_message(Text("review"), critic)
            for _ in range(12):
                await asyncio.sleep(0.25)
                stallwatch.mark_progress()
            return Text("two interviews")

    class Critic(RoutedAgent):
        @rpc
        async def handle(self, message: Text, ctx: MessageContext) -> Text:
            if message.content in ("trade", "lend"):
                return await trade(self, message, "writer")
            if message.content == "hang":
                await asyncio.Event().wait()
            return await self.send_message(Text("sources"), AgentId("writer", self.id.key))

    async def main(address, name, first_request):
        runtime = watch(GrpcWorkerAgentRuntime(address))
        runtime._next_request_id = int(first_request)  # the host mixes up like ids of two workers
        await runtime.start()
        kind = Writer if name == "writer" else Critic
        await kind.register(runtime, name, lambda: kind(name))
        print("ready")
        await asyncio.Event().wait()

    asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
async def address():
    address = f"127.0.0.1:{free_port()}"
    host = GrpcWorkerAgentRuntimeHost(address)
    host.start()
    yield address
    await host.stop(grace=0)


@pytest.fixture
async def connect(address):
    made = []

    async def connect(watchdog):
        made.append(runtime := watched(GrpcWorkerAgentRuntime(address), watchdog))
        runtime.add_message_serializer(try_get_known_serializers_for_type(Text))
        await runtime.start()
        return runtime

    yield connect
    for runtime in made:
        await runtime.stop()


def eventually(condition):
    return asyncio.to_thread(until, condition, 60)


async def workers(fleet, address, **env):  # noqa: F811
    started = [
        fleet.program(WORKER, address, name, first, env=env)
        for name, first in (("writer", "1000"), ("critic", "2000"))
    ]
    await eventually(lambda: all("ready" in each.output() for each in started))
    return started


async def test_a_cycle_between_workers_is_a_deadlock_and_its_likenesses_are_not(
    watch,
    address,
    connect,
    fleet,  # noqa: F811
):
    monitor = await asyncio.to_thread(fleet.monitor)
    started = await workers(fleet, address, STALLWATCH_STALL_AFTER="2")
    watchdog = watch(store=fleet.url, stall_after=2)
    client = await connect(watchdog)

    def ask(text):
        return client.send_message(Text(text), agent_id("writer"))

    assert await ask("unlocked") == Text("two interviews")
    assert not [i for each in (monitor, *started) for i in each.incidents()]
    assert not watchdog.opened
    assert await ask("timed") == Text("unreviewed")
    assert not [i for each in (monitor, *started) for i in each.incidents("deadlock")]

    stuck = asyncio.create_task(ask("locked"))
    [incident] = await eventually(lambda: monitor.incidents("deadlock"))
    stuck.cancel()
    assert sorted(name.partition("#")[0] for name in incident["cycle"]) == [
        "critic",
        "writer",
        "writer",
    ]
    assert USER_ID not in str(incident)
    assert "waits for a lock held by writer" in str(incident["culprits"])


async def test_a_cycle_through_two_runs_is_a_stall_at_the_locks(watch, address, connect, fleet):  # noqa: F811
    started = await workers(fleet, address, STALLWATCH_STALL_AFTER="2")
    client = await connect(watch(store=fleet.url))
    sends = [client.send_message(Text("trade"), agent_id(name)) for name in ("writer", "critic")]
    stuck = asyncio.gather(*sends, return_exceptions=True)
    found = await eventually(lambda: [i for each in started for i in each.incidents()])
    stuck.cancel()
    assert found[0]["culprits"][0]["blocked_on"] == "lock"


async def test_an_unknown_recipient_and_a_dead_worker_are_explained(
    watch,
    address,
    connect,
    fleet,  # noqa: F811
):
    monitor = await asyncio.to_thread(fleet.monitor)
    _, critic = await workers(fleet, address)
    watchdog = watch(store=fleet.url, stall_after=4, on_stall="abort")
    client = await connect(watchdog)
    with pytest.raises(StallError, match="no watched worker has taken its message to cirtic"):
        await client.send_message(Text("hang"), agent_id("cirtic"))

    stuck = asyncio.create_task(client.send_message(Text("hang"), agent_id("critic")))
    await eventually(
        lambda: any(w.taken for run in list(watchdog.engine.runs) for w in list(run.waits))
    )
    os.kill(critic.pid, signal.SIGKILL)
    with pytest.raises(StallError, match="the worker that took its message to critic is gone"):
        await stuck
    [incident] = await eventually(lambda: monitor.incidents("process_lost"))
    assert "critic" in incident["culprits"][0]["path"]


async def test_workers_in_one_process_need_no_store(watch, connect):
    watchdog, lock = watch(on_stall="abort"), asyncio.Lock()

    async def write(agent, message):
        async with lock:
            return await agent.ask("critic", message)

    first, second = await connect(watchdog), await connect(watchdog)
    second._next_request_id = 1000
    await Acting.register(first, "writer", lambda: Acting(write))
    await Acting.register(second, "critic", lambda: Acting(lambda a, m: a.ask("writer", m)))
    with pytest.raises(StallError, match="Deadlock: writer → critic → writer"):
        await first.send_message(Text("go"), agent_id("writer"))


async def test_a_subscriber_on_a_worker_is_watched(watch, connect):
    watchdog = watch(stall_after=0.4, on_stall="abort")
    worker = await connect(watchdog)
    await Acting.register(worker, "billing", lambda: Acting(lambda agent, message: forever()))
    await worker.add_subscription(TypeSubscription("orders", "billing"))
    await worker.publish_message(Text("x"), TopicId("orders", USER_ID))
    incident = await asyncio.to_thread(watchdog.wait_for, "resolved")
    assert incident.culprits[0].path == ["orders", "billing"]
    await eventually(lambda: not watchdog.engine.runs)
