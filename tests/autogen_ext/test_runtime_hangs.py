import asyncio
import threading

import pytest
from autogen_core import DefaultInterventionHandler, DropMessage, TypeSubscription

import stallwatch
import support.teams
from stallwatch import Recover, StallError
from stallwatch_autogen import StallwatchIntervention
from stallwatch_autogen.demo import writer_and_critic
from support import line_with
from support.teams import (
    USER_ID,
    Acting,
    Text,
    agent_id,
    forever,
    hangs_once,
    incident_of,
    nothing_left,
    runtime_of,
    topic,
)

FOREVER = line_with("waits for ever", support.teams.__file__)


async def echo(agent, message):
    return message


async def hang(agent, message):
    await forever()


async def test_the_one_silent_worker_is_named_and_retried_alone(simulate):
    watchdog, visas, started = simulate(stall_after=0.5, on_stall="retry"), hangs_once("ok"), []

    async def work(agent, message):
        started.append(agent.id.type)
        return "ok"

    async def plan(agent, message):
        return await asyncio.gather(*(agent.ask(n, message) for n in ("a", "visas", "b")))

    async with nothing_left(watchdog):
        runtime = await runtime_of(watchdog, planner=plan, a=work, b=work, visas=visas)
        assert await runtime.send_message(Text("go"), agent_id("planner")) == ["ok"] * 3
        await runtime.stop_when_idle()
    [incident] = watchdog.opened
    [culprit] = incident.culprits
    assert (culprit.path, culprit.blocked_on) == (["planner", "visas"], "event")
    assert culprit.where.endswith(FOREVER)
    assert (incident.branches, incident.queue_depth, started) == (3, 2, ["a", "b"])
    assert USER_ID not in incident.to_json()


async def test_a_fallback_answers_for_a_handler(simulate):
    policy = Recover(fallback=lambda incident, message: Text(f"no {message.content}"))
    runtime = await runtime_of(simulate(stall_after=0.3, on_stall=policy), clerk=hang)
    assert await runtime.send_message(Text("rope"), agent_id("clerk")) == Text("no rope")
    await runtime.stop_when_idle()


async def test_a_send_back_under_a_lock_is_a_deadlock(simulate):
    watchdog = simulate(on_stall="abort")
    async with nothing_left(watchdog):
        with pytest.raises(StallError) as raised:
            await writer_and_critic(watchdog)
    incident = raised.value.incident
    assert incident.summary == "Deadlock: writer → critic → writer"
    assert {culprit.blocked_on for culprit in incident.culprits} == {"agent", "lock"}


async def test_a_deadlock_between_two_runs_loses_one_victim(simulate):
    watchdog = simulate(on_stall=Recover(fallback=lambda incident, message: "gave way"))
    locks, both = {"north": asyncio.Lock(), "south": asyncio.Lock()}, asyncio.Barrier(2)

    async def trade(agent, message):
        async with locks[agent.id.type]:
            if message == "lend":
                return "lent"
            await both.wait()
            return await agent.ask(message, "lend")

    runtime = await runtime_of(watchdog, north=trade, south=trade)
    replies = await asyncio.gather(
        runtime.send_message("south", agent_id("north")),
        runtime.send_message("north", agent_id("south")),
    )
    await runtime.stop_when_idle()
    assert sorted(replies) == ["gave way", "lent"]
    assert [incident.kind for incident in watchdog.opened] == ["deadlock"]


@pytest.mark.parametrize("ignore", [True, False])
async def test_a_hang_far_down_a_publish_aborts_its_run_and_no_other(simulate, ignore, caplog):
    watchdog = simulate(stall_after=0.4, on_stall="abort")

    async def intake(agent, message):
        await agent.tell("billing", message)

    async with nothing_left(watchdog):
        options = {"ignore_unhandled_exceptions": ignore}
        runtime = await runtime_of(watchdog, options=options, intake=intake, billing=hang, e=echo)
        await runtime.publish_message(Text("order"), topic("intake"))
        await incident_of(watchdog, "resolved")
        assert await runtime.send_message("still here", agent_id("e")) == "still here"
        with pytest.raises(StallError) as raised:
            await runtime.stop_when_idle()
    assert raised.value.incident.culprits[0].path == ["intake", "billing"]
    assert raised.value.incident.steps_completed == 1
    assert not [record for record in caplog.records if record.name.startswith("autogen")]


async def test_inside_a_run_of_the_users_own_the_wait_for_a_publish_raises(simulate):
    watchdog = simulate(stall_after=0.3, on_stall="abort")
    runtime = await runtime_of(watchdog, handlers=[], billing=hang)
    with pytest.raises(StallError, match="pipeline"), watchdog.run("pipeline"):  # noqa: PT012
        await runtime.publish_message("x", topic("billing"))
        with pytest.raises(StallError):
            await runtime.stop_when_idle()


async def test_a_run_outlasts_its_reply_and_its_callers_timeout(simulate):
    watchdog = simulate(stall_after=0.5, on_stall="abort")
    async with nothing_left(watchdog):
        runtime = await runtime_of(watchdog, clerk=hang)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(runtime.send_message("x", agent_id("clerk")), 0.05)
        with pytest.raises(StallError):
            await runtime.stop_when_idle()
    assert [incident.run for incident in watchdog.opened] == ["clerk"]


async def test_queue_depth_counts_handlers_in_flight(simulate):
    watchdog = simulate(stall_after=0.5, on_stall="abort")

    async def fan_out(agent, message):
        await asyncio.gather(*(agent.ask("worker", n) for n in range(50)))

    runtime = await runtime_of(watchdog, boss=fan_out, worker=hang)
    with pytest.raises(StallError, match="50 of 50 branches") as raised:
        await runtime.send_message("go", agent_id("boss"))
    await runtime.stop_when_idle()
    assert raised.value.incident.queue_depth == 51


async def test_a_runtime_that_was_never_started_is_named_as_the_cause(simulate):
    watchdog = simulate(stall_after=0.3, on_stall="abort")
    runtime = await runtime_of(watchdog, start=False, clerk=echo)
    with pytest.raises(StallError, match=r"(?s)runtime is not running.*runtime\.start") as raised:
        await runtime.send_message("x", agent_id("clerk"))  # sends too early
    assert raised.value.incident.culprits[0].where.endswith(line_with("sends too early", __file__))


async def test_stop_when_idle_after_a_dropped_message_is_a_deadlock(simulate):
    class Censor(DefaultInterventionHandler):
        async def on_publish(self, message, *, message_context):
            return DropMessage

    watchdog = simulate(on_stall="abort")
    async with nothing_left(watchdog):
        handlers = [StallwatchIntervention(watchdog), Censor()]
        runtime = await runtime_of(watchdog, handlers=handlers, clerk=echo)
        await runtime.publish_message("x", topic("clerk"))
        with pytest.raises(StallError, match="dropped message") as raised:
            await runtime.stop_when_idle()  # never idle
    assert raised.value.incident.culprits[0].where.endswith(line_with("never idle", __file__))


async def test_a_hung_intervention_handler_is_the_culprit_and_lets_nothing_through(simulate):
    class Approval(DefaultInterventionHandler):
        async def on_send(self, message, *, message_context, recipient):
            await forever()

    watchdog, clerk = simulate(stall_after=0.3, on_stall="abort"), hangs_once("never")
    async with nothing_left(watchdog):
        handlers = [Approval(), StallwatchIntervention(watchdog)]
        runtime = await runtime_of(watchdog, handlers=handlers, clerk=clerk)
        with pytest.raises(StallError) as raised:
            await runtime.send_message("x", agent_id("clerk"))
        await runtime.stop_when_idle()
    assert raised.value.incident.culprits[0].path == ["clerk", "Approval"]
    assert clerk.calls == 0


async def test_a_hung_agent_factory_is_the_culprit(simulate):
    watchdog = simulate(stall_after=0.3, on_stall="abort")
    runtime = await runtime_of(watchdog)
    await Acting.register(runtime, "clerk", forever)
    await runtime.add_subscription(TypeSubscription("orders", "clerk"))
    await runtime.publish_message("x", topic("orders"))
    with pytest.raises(StallError) as raised:
        await runtime.stop_when_idle()
    assert raised.value.incident.culprits[0].path == ["orders", "clerk", "factory"]


async def test_a_handler_that_blocks_the_loop_is_interrupted(watch):
    async def block(agent, message):
        threading.Event().wait()

    runtime = await runtime_of(watch(budgets={"clerk": 1}, on_stall="abort"), clerk=block)
    with pytest.raises(StallError, match="blocks the event loop"):
        await runtime.send_message("x", agent_id("clerk"))
    await runtime.stop_when_idle()


async def test_declared_waits_between_subscribers_make_a_deadlock(simulate):
    watchdog = simulate(on_stall="abort")

    async def wait_for_the_other(agent, message):
        with stallwatch.waiting_on({"a": "b", "b": "a"}[agent.id.type]):
            await forever()

    runtime = await runtime_of(watchdog, a=wait_for_the_other, b=wait_for_the_other)
    await runtime.add_subscription(TypeSubscription("a", "b"))
    await runtime.publish_message("x", topic("a"))
    with pytest.raises(StallError) as raised:
        await runtime.stop_when_idle()
    assert sorted(raised.value.incident.cycle) == ["a", "b"]


async def test_a_hung_publisher_is_the_culprit_and_not_who_waits_on_it(simulate):
    async def boss(agent, message):
        await agent.tell("helper", message)
        await forever()

    async def helper(agent, message):
        with stallwatch.waiting_on("boss"):
            await forever()

    runtime = await runtime_of(
        simulate(stall_after=0.4, on_stall="abort"), boss=boss, helper=helper
    )
    with pytest.raises(StallError) as raised:
        await runtime.send_message("go", agent_id("boss"))
    await runtime.stop_when_idle()
    assert raised.value.incident.chain == ["helper", "boss"]


def other(agent):
    return {"ping": "pong", "pong": "ping"}[agent.id.type]


async def nest(agent, message):
    return await agent.ask(other(agent), message)


async def publish(agent, message):
    await agent.tell(other(agent), message)


async def publish_and_linger(agent, message):
    await publish(agent, message)
    await asyncio.sleep(0.01)


async def storm(agent, message):
    await publish(agent, message)
    await publish(agent, message)


async def send_and_forget(agent, message):
    agent.task = asyncio.create_task(agent.ask(other(agent), message))
    agent.task.add_done_callback(lambda task: task.exception())


async def ask_again(agent, message):
    while agent.id.type == "ping":
        await asyncio.wait_for(agent.ask("pong", message), 30)
    return "not yet"


@pytest.mark.parametrize(
    "act", [nest, publish, publish_and_linger, storm, send_and_forget, ask_again]
)
async def test_messages_that_go_round_are_a_livelock(simulate, act):
    watchdog = simulate(on_stall="abort")
    async with nothing_left(watchdog):
        runtime = await runtime_of(watchdog, ping=act, pong=act)
        await runtime.publish_message(Text("again"), topic("ping"))
        with pytest.raises(StallError):
            await runtime.stop_when_idle()
    [incident] = watchdog.opened
    assert incident.kind == "livelock"
    assert "pong" in incident.cycle


async def test_sends_that_nest_for_ever_on_new_data_never_finish_a_step_and_so_stall(simulate):
    async def deeper(agent, number):
        await asyncio.sleep(0.01)
        return await agent.ask(other(agent), number + 1)

    watchdog = simulate(stall_after=0.5, on_stall="abort")
    async with nothing_left(watchdog):
        runtime = await runtime_of(watchdog, ping=deeper, pong=deeper)
        with pytest.raises(StallError, match="no progress"):
            await runtime.send_message(0, agent_id("ping"))
        await runtime.stop_when_idle()


async def test_cancel_stops_the_run_of_one_id_from_another_thread(simulate):
    watchdog, release = simulate(), asyncio.Event()

    async def wait(agent, message):
        await release.wait()
        return message

    ours = StallwatchIntervention(watchdog, run_id=lambda message: f"order-{message}")
    runtime = await runtime_of(watchdog, handlers=[ours], boss=lambda a, m: a.ask("w", m), w=wait)
    first, second = (asyncio.create_task(runtime.send_message(n, agent_id("boss"))) for n in (1, 2))
    await asyncio.sleep(0.05)
    assert await asyncio.to_thread(watchdog.cancel, "order-1")
    with pytest.raises(StallError, match="Cancelled"):
        await first
    release.set()
    assert await second == 2
    await runtime.stop_when_idle()


async def test_a_published_messages_run_has_its_publishers_trace(simulate):
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    watchdog, tracer = (
        simulate(stall_after=1, on_stall="abort"),
        sdk.TracerProvider().get_tracer("t"),
    )
    with tracer.start_as_current_span("start-up"):
        runtime = await runtime_of(watchdog, clerk=hang)
    with tracer.start_as_current_span("request") as span:
        await runtime.publish_message("x", topic("clerk"))
    with pytest.raises(StallError) as raised:
        await runtime.stop_when_idle()
    assert raised.value.incident.ids == {"trace_id": f"{span.get_span_context().trace_id:032x}"}
