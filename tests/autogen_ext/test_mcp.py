"""Real MCP servers, behind a workbench and behind tool adapters."""

import asyncio
import sys

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_ext.tools.mcp import McpWorkbench, StdioServerParams, mcp_server_tools

from stallwatch import StallError
from stallwatch_autogen import watch as watched
from support import PATIENCE, Clock, mcp_server
from support.teams import Scripted, call, said

SECRET = "hunter2"


def server(*arguments):
    arguments = [*(arguments or (mcp_server.__file__, "stdio")), SECRET]
    return StdioServerParams(command=sys.executable, args=arguments, read_timeout_seconds=600)


def worker(folder, reports=(), **options):
    client = Scripted(lambda messages: [call("work", folder=str(folder), reports=list(reports))])
    return AssistantAgent("worker", client, **options)


async def eventually(condition):
    async with asyncio.timeout(4 * PATIENCE):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


async def step_that_asks(watchdog, method):
    """The open step that waits for this request to an MCP server."""

    def find():
        waits = [pair for run in watchdog.engine.runs for pair in run.blocked_in.items()]
        return next((step for each, step in waits if method in str(each.explain())), None)

    return await eventually(find)


async def ending(watchdog, running):
    await eventually(lambda: watchdog.advance(0.05) or running.done())
    return await running


async def test_a_silent_tool_names_its_server_and_request(watch, tmp_path):
    watchdog = watch(clock=Clock(), stall_after=5, on_stall="abort")
    async with McpWorkbench(server()) as workbench:
        agent = watched(worker(tmp_path, workbench=workbench), watchdog)
        running = asyncio.create_task(agent.run(task="Go."))
        await step_that_asks(watchdog, "work")
        with pytest.raises(StallError) as raised:
            await ending(watchdog, running)
        (tmp_path / "0").touch()
        assert said(await agent.run(task="Again."))[-1] == "done"
    [culprit] = raised.value.incident.culprits
    assert (culprit.path, culprit.blocked_on) == (["worker", "work"], "mcp")
    assert "parts" in culprit.detail
    assert SECRET not in raised.value.incident.to_json()


@pytest.mark.parametrize("through", ["workbench", "tools"])
async def test_reports_of_progress_keep_a_long_tool_going(watch, tmp_path, through):
    watchdog = watch(clock=Clock(), stall_after=5, on_stall="abort")
    async with McpWorkbench(server()) as workbench:
        source = workbench if through == "workbench" else await mcp_server_tools(server())
        agent = watched(worker(tmp_path, range(1, 5), **{through: source}), watchdog)
        running = asyncio.create_task(agent.run(task="Go."))
        step = await step_that_asks(watchdog, "work")
        for position in range(4):
            watchdog.advance(3)
            (tmp_path / str(position)).touch()
            await eventually(lambda: step.alive == watchdog.clock())
        (tmp_path / "4").touch()
        assert "done" in said(await running)[-1]
    assert not watchdog.opened


async def test_a_server_that_never_starts_is_named_and_does_not_hold_up_the_error(watch, tmp_path):
    watchdog = watch(clock=Clock(), stall_after=5, on_stall="abort")

    async def program():
        async with McpWorkbench(server("-c", "import sys; sys.stdin.read()")) as workbench:
            await watched(worker(tmp_path, workbench=workbench), watchdog).run(task="Go.")

    running = asyncio.create_task(program())
    await step_that_asks(watchdog, "MCP")
    with pytest.raises(StallError) as raised:
        await ending(watchdog, running)
    [culprit] = raised.value.incident.culprits
    assert (culprit.path, culprit.blocked_on) == (["worker", "McpWorkbench.list_tools"], "mcp")
    assert "10m" in culprit.detail
