"""Tools on a real MCP server, over each transport."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from crewai.mcp import MCPServerHTTP, MCPServerSSE, MCPServerStdio
from crewai.utilities.string_utils import sanitize_tool_name
from crewai_ext.crews import agent_of, crew_of, scripted

from stallwatch import StallError
from support import PATIENCE, free_port, until

SERVER = str(Path(__file__).with_name("mcp_server.py"))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(params=["stdio", "streamable-http", "sse"])
def server(request, tmp_path):
    """Its settings, which hold a password in the way that is usual for the transport."""
    arguments = [SERVER, request.param, str(tmp_path)]
    if request.param == "stdio":
        yield MCPServerStdio(command=sys.executable, args=[*arguments, "--token", "swordfish"])
        return
    port = free_port()
    with subprocess.Popen([sys.executable, *arguments, str(port)]) as child:
        try:
            until(lambda: is_listening(port), 120)
            kind, path = (MCPServerSSE, "sse") if request.param == "sse" else (MCPServerHTTP, "mcp")
            yield kind(url=f"http://127.0.0.1:{port}/{path}?api_key=swordfish")
        finally:
            child.kill()


def client_of(server, tool="fetch", native=True):
    """An agent that calls this tool of the server once, and answers with the result."""

    def script(results):
        names = (sanitize_tool_name(each.name) for each in agent.agent_executor.tools)
        tools = dict(zip(names, agent.agent_executor.original_tools, strict=True))
        [name] = [name for name, each in tools.items() if each.original_tool_name == tool]
        return results[0] if results else [(name, {"key": "a"})]

    agent = agent_of(scripted(script, native), mcps=[server])
    return agent


def answers(server, tool, result):
    """Watched or not, CrewAI may fail to hang up on a streamable HTTP server that has answered."""
    error = "Error during MCP client disconnect: no running event loop"
    failed = f"Error executing tool: Error executing MCP tool {tool}: {error}"
    return (result, failed) if isinstance(server, MCPServerHTTP) else (result,)


@pytest.mark.parametrize("native", [True, False], ids=["native", "react"])
def test_a_tool_has_its_own_name_without_the_servers_command_line_or_url(watch, server, native):
    watchdog = watch(budgets={"fetch": 1}, on_stall="abort")
    with pytest.raises(StallError) as raised:
        crew_of(watchdog, client_of(server, native=native)).kickoff()
    incident = raised.value.incident
    assert incident.culprits[0].path == ["crew", "Clerk", "task 1", "fetch"]
    assert "swordfish" not in incident.to_json() + str(raised.value)
    [culprit] = incident.culprits
    assert culprit.blocked_on == "mcp"
    assert "stock" in culprit.detail
    assert "tools/call" in culprit.detail


def test_progress_notifications_are_progress(simulate, server, tmp_path):
    watchdog = simulate(stall_after=5, on_stall="abort")
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(crew_of(watchdog, client_of(server, "index")).kickoff)
        until((tmp_path / "called").exists, 120)
        for number in range(4):
            watchdog.advance(3, tick=1)
            (tmp_path / f"part {number}").touch()
            until(lambda: any(run.moved == watchdog.clock() for run in list(watchdog.engine.runs)))
        (tmp_path / "part 4").touch()
        assert done.result(PATIENCE).raw in answers(server, "index", "indexed")
    assert watchdog.opened == []


def test_the_model_is_told_of_a_hung_call_and_the_server_can_be_used_again(watch, server):
    crew = crew_of(watch(budgets={"fetch": 1}, on_stall="recover"), client_of(server), cache=False)
    assert crew.kickoff().raw.startswith("[stallwatch]")
    assert crew.kickoff().raw in answers(server, "fetch", "42")
