"""Real `mcp` sessions with a real server, on a simulated clock."""

import asyncio
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from datetime import timedelta
from importlib.metadata import version

import pytest

from stallwatch import StallError
from stallwatch.integrations.mcp import explain_mcp_wait, sessions
from support import PATIENCE, free_port, run_program, until

mcp = pytest.importorskip("mcp")

from mcp.client.sse import sse_client  # noqa: E402
from mcp.client.streamable_http import streamable_http_client  # noqa: E402

from support import mcp_server  # noqa: E402

sessions.hold(mcp)  # as an adapter does
SECRET = "hunter2"
MINUTES_5 = timedelta(minutes=5) if version("mcp").startswith("1.") else 300


def stdio(*arguments):
    arguments = arguments or (mcp_server.__file__, "stdio")
    parameters = mcp.StdioServerParameters(command=sys.executable, args=[*arguments, SECRET])
    return mcp.stdio_client(parameters, errlog=sys.__stderr__)


@pytest.fixture(scope="module", params=["stdio", "sse", "mcp"])
def transport(request):
    """What opens the transport, and how an incident tells where the server is."""
    if request.param == "stdio":
        yield stdio, "(process "
        return
    port = free_port()

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, mcp_server.__file__, request.param, str(port)]) as child:
        try:
            until(listens, 4 * PATIENCE)
            opener = sse_client if request.param == "sse" else streamable_http_client
            url = f"http://me:{SECRET}@127.0.0.1:{port}/{request.param}?key={SECRET}"
            if request.param == "sse":  # it refuses an endpoint that lacks the same credentials
                url = url.replace(f"me:{SECRET}@", "")
            yield (lambda: opener(url)), f"at 127.0.0.1:{port}"
        finally:
            child.kill()


@asynccontextmanager
async def connected(opener, **options):
    """A session, whose `heard` has the methods of the notifications that the program got."""

    async def hear(message):
        session.heard.append(getattr(message, "root", message).method)

    async with opener() as (read, write, *_):
        session = mcp.ClientSession(read, write, message_handler=hear, **options)
        session.heard = []
        async with session:
            await session.initialize()
            yield session


async def soon(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.01)


async def call(watchdog, session, *arguments, **options):
    """A task that is waiting for a tool, in a step."""

    async def step():
        with watchdog.run("job") as run:
            return await run.step("use", kind="tool").acall(
                session.call_tool, *arguments, **options
            )

    task = asyncio.create_task(step())
    await soon(lambda: explain_mcp_wait(task))
    return task


async def pass_time(watchdog, seconds):
    """From another thread, as the watchdog's own looks come."""
    await asyncio.to_thread(watchdog.advance, seconds, tick=1)


async def report(session, folder, position):
    (folder / str(position)).touch()
    await soon(lambda: session.heard.count("notifications/message") > position)


async def test_progress_is_progress_and_its_end_is_a_stall_that_names_the_server(
    simulate, transport, tmp_path
):
    opener, where = transport
    async with connected(opener, read_timeout_seconds=MINUTES_5) as session:
        watchdog = simulate(stall_after=10)  # too late to have seen the server give its name
        task = await call(
            watchdog, session, "work", {"folder": str(tmp_path), "reports": [1, 2, 3]}
        )
        for position in range(3):
            await pass_time(watchdog, 8)
            await report(session, tmp_path, position)
        assert watchdog.opened == []
        await pass_time(watchdog, 12)
        (tmp_path / "3").touch()
        assert (await task).content[0].text == "done"
    [incident] = watchdog.opened
    detail = incident.culprits[0].detail
    assert incident.culprits[0].blocked_on == "mcp"
    assert detail.startswith(f'waits for the MCP server "parts" {where}')
    assert 'to answer tools/call "work"; it reported progress 3×, but none for 10' in detail
    assert detail.endswith("the read timeout is 5m 00s")
    assert "read_timeout" not in incident.advice
    assert not [text for text in (SECRET, str(tmp_path)) if text in incident.to_json()]
    assert "notifications/progress" not in session.heard


async def test_the_program_gets_the_progress_that_it_asks_for(simulate, tmp_path):
    reported, watchdog = [], simulate(stall_after=10)

    async def note(progress, total, message):
        reported.append(progress)

    async with connected(stdio) as session:
        for options in [{"progress_callback": note}, {"meta": {"progressToken": "mine"}}]:
            (folder := tmp_path / min(options)).mkdir()
            session.heard.clear()
            arguments = {"folder": str(folder), "reports": [1, 2]}
            task = await call(watchdog, session, "work", arguments, **options)
            for position in range(2):
                await pass_time(watchdog, 8)
                await report(session, folder, position)
            (folder / "2").touch()
            await task
            assert session.heard.count("notifications/progress") == 2
    assert (reported, watchdog.opened) == ([1, 2], [])


async def test_a_report_that_repeats_itself_is_no_progress_and_an_abort_spares_the_session(
    simulate, tmp_path
):
    watchdog = simulate(stall_after=10, on_stall="abort")
    async with connected(stdio) as session:
        task = await call(watchdog, session, "work", {"folder": str(tmp_path), "reports": [1] * 4})
        for position in range(3):
            await report(session, tmp_path, position)
            await pass_time(watchdog, 4)
        with pytest.raises(StallError, match=r"no read timeout(.|\n)*read_timeout_seconds"):
            await asyncio.wait_for(task, PATIENCE)
        assert len((await session.list_tools()).tools) == 2
        (tmp_path / "3").touch()  # so that a report comes while the session closes


async def test_a_servers_question_is_a_wait_for_a_person(simulate):
    watchdog = simulate(stall_after=10)

    async def think(context, question):
        await pass_time(watchdog, 100)
        return mcp.types.ElicitResult(action="decline")

    async with connected(stdio, elicitation_callback=think) as session:
        assert (await (await call(watchdog, session, "confirm", {}))).content[0].text == "decline"
    assert watchdog.opened == []


async def test_a_server_that_never_starts_is_known_by_its_process_outside_any_step():
    async def start():
        async with connected(lambda: stdio("-c", "import sys; sys.stdin.read()")):
            pass

    task = asyncio.create_task(start())
    await soon(lambda: (told := explain_mcp_wait(task)) and "(process" in told.detail)
    told = explain_mcp_wait(task)
    assert "to answer initialize" in told.detail
    assert SECRET not in told.detail
    task.cancel()
    await asyncio.wait([task])


def test_importing_the_adapter_kit_is_enough_to_learn_a_servers_name(tmp_path):
    source = """
        import stallwatch.adapter, mcp
        assert mcp.ClientSession.send_request.__wrapped__
    """
    assert run_program(tmp_path, source).returncode == 0
