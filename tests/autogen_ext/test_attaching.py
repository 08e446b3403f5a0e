import re
import subprocess
import sys
from pathlib import Path

import pytest
from autogen_agentchat.teams import RoundRobinGroupChat

from stallwatch_autogen import StallwatchIntervention
from stallwatch_autogen import watch as watched
from stallwatch_autogen.agentchat import adapter
from support import run_program
from support.teams import Acting, Speaker

ROOT = Path(__file__).parents[2]


def test_the_example_catches_its_hang_and_finishes():
    command = [sys.executable, ROOT / "examples" / "autogen_team.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True)
    assert done.stdout == "valves at 12 euros\nBooked.\n"
    assert "buyer → request_quote" in done.stderr


def test_what_cannot_be_watched_is_refused():
    mine = type("MyAgent", (type("Agent", (), {"__module__": "ag2.agent"}),), {})
    for target, why in [
        (mine(), "MyAgent: AG2 1.x has no adapter"),
        (Acting(None), "watch the runtime"),
        (RoundRobinGroupChat, "not the class"),
        ("team", "expected an AutoGen team"),
    ]:
        with pytest.raises(TypeError, match=why):
            watched(target)
    with pytest.raises(TypeError, match=r"expected a stallwatch\.Watchdog"):
        StallwatchIntervention("order-17")
    with pytest.raises(TypeError, match="run_id"):
        watched(Speaker("a"), run_id=["order-17"])


def test_the_package_works_without_autogen(tmp_path):
    program = """
        import sys
        sys.modules["autogen_core"] = None
        import stallwatch_autogen

        try:
            stallwatch_autogen.watch(object())
        except TypeError as error:
            print(error)
        from stallwatch_autogen import StallwatchIntervention
    """
    done = run_program(tmp_path, program)
    assert "expected an AutoGen team" in done.stdout
    assert 'pip install "/path/to/stallwatch[autogen]"' in done.stderr


def test_every_seam_is_there():
    adapter.probe()
    found = adapter.found
    names = {place.partition(":")[2] for place in found}
    assert {"BaseGroupChat.run_stream", "BaseGroupChat._output_message_queue"} <= names
    assert [place for place, there in found.items() if not there] == []


async def test_one_team_in_two_watch_calls_is_watched_once(watch):
    async def count(messages):
        return str([step.name for run in watchdog.engine.runs for step in run.steps])

    watchdog = watch()
    team = RoundRobinGroupChat([watched(Speaker("a", count), watchdog)], name="t", max_turns=1)
    result = await watched(watched(team, watchdog), watchdog).run(task="Go.")
    assert result.messages[-1].content == "['t', 'a']"


UNEDITED = """
    import stallwatch
    budgets = {{"quote": 0.5, "clerk": 0.5}}
    watchdog = stallwatch.install(stallwatch.Watchdog(budgets=budgets, on_stall="abort"))

    import sys
    import {first}
    assert "stallwatch_autogen" in sys.modules
    print("loaded:", [name for name in ("autogen_agentchat", "grpc") if name in sys.modules])

    import asyncio, threading
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.teams import RoundRobinGroupChat
    from support.teams import Scripted, agent_id, call, forever, runtime_of

    taken = threading.Lock()
    taken.acquire()

    def quote() -> str:
        taken.acquire()

    async def main():
        agent = AssistantAgent("buyer", Scripted(lambda m: [call("quote")]), tools=[quote])
        team = RoundRobinGroupChat([agent], name="shop")
        unmarked = await runtime_of(None, handlers=[], clerk=lambda agent, message: forever())
        marked = await runtime_of(None, clerk=lambda agent, message: forever())
        for work in (
            team.run(task="Order."),
            unmarked.send_message("x", agent_id("clerk")),
            marked.send_message("x", agent_id("clerk")),
        ):
            try:
                await work
            except stallwatch.StallError as error:
                print(*(culprit.path for culprit in error.incident.culprits))
        await team.reset()

    asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("first", "loaded"), [("autogen_core", []), ("autogen_agentchat.teams", ["autogen_agentchat"])]
)
def test_install_watches_everything_once_and_a_lost_thread_does_not_hold_the_exit(
    tmp_path, first, loaded
):
    done = run_program(tmp_path, UNEDITED.format(first=first))
    assert done.returncode == 0, done.stderr
    paths = [["shop", "buyer", "quote"], ["clerk", "clerk"], ["clerk", "clerk"]]
    assert done.stdout.splitlines() == [f"loaded: {loaded}", *map(str, paths)]
    assert [i["status"] for i in done.incidents].count("open") == 3
    assert "Traceback" not in done.stderr


WITHOUT_SEAMS = """
    import asyncio, os, sys, traceback

    import autogen_agentchat.teams, autogen_ext.models.replay, autogen_ext.runtimes.grpc
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.teams import DiGraphBuilder, GraphFlow
    from autogen_core import DefaultInterventionHandler

    import stallwatch
    from stallwatch.adapter import table
    from stallwatch_autogen import StallwatchIntervention, watch
    from stallwatch_autogen.agentchat import adapter as seams
    from support.teams import *

    class Upper(DefaultInterventionHandler):
        async def on_send(self, message, *, message_context, recipient):
            return message.upper()

    def quote() -> str:
        return "12 euros"

    async def clerk(agent, message):
        await agent.tell("log", message)
        return message

    async def program():
        watchdog = stallwatch.Watchdog(on_stall="abort")
        handlers = [Upper(), StallwatchIntervention(watchdog)]
        runtime = await runtime_of(None, handlers=handlers, clerk=clerk, log=hangs_never)
        reply = await runtime.send_message("hi", agent_id("clerk"))
        await runtime.stop_when_idle()
        buyer = AssistantAgent("buyer", Scripted(lambda m: [call("quote")]), tools=[quote])
        agents = [buyer, Speaker("last")]
        graph = DiGraphBuilder().add_node(buyer).add_node(agents[1]).add_edge(*agents).build()
        result = await watch(GraphFlow(agents, graph), watchdog).run(task="Go.")
        return [reply, *said(result), len(watchdog.engine.runs)]

    async def hangs_never(agent, message):
        pass

    def hide(gone):
        get, read = seams.get, seams.read
        seams.get = lambda place, why: get(place + "_gone" * (place == gone), why)
        lost = gone.rpartition(".")[2]
        hidden = lambda name: name + "_gone" * (name == lost)
        seams.read = lambda owner, name, why: read(owner, hidden(name), why)
        table.getattr = lambda owner, name, *default: getattr(owner, hidden(name), *default)

    for gone in sys.argv[1:]:  # wrappers go in once in a process
        if os.fork() == 0:
            try:
                hide(gone)
                print(gone, asyncio.run(program()), flush=True)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.wait()
"""


def test_the_result_is_the_same_without_any_one_private_attribute(tmp_path):
    adapter.probe()
    names = ["nothing", *(place for place in adapter.found if re.search(r"Runtime|:.*\._", place))]
    assert len(names) > 25
    done = run_program(tmp_path, WITHOUT_SEAMS, after=names)
    result = ["HI", "Go.", "12 euros", "last 1", 0]
    assert done.stdout.splitlines() == [f"{name} {result}" for name in names], done.stderr
    assert not done.incidents
    assert "Traceback" not in done.stderr
    assert done.stderr.count("RuntimeQueue._put_gone, so watching sends and publishes won't") == 1
