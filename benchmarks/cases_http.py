"""Requests through each HTTP library and through MCP, bare and inside a watched step.

A stream has 10,000 events, and "small" is 200 requests that aren't streamed. The variant "limits"
enforces `HttpLimits`. The servers have their own processes, so that their CPU time isn't counted.
"""

import asyncio
import json
import subprocess
import sys
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import compared

CHUNKS, REQUESTS = 10_000, 200
VARIANTS = ("bare", "stallwatch", "limits")
QUESTION = {"model": "m", "messages": [{"role": "user", "content": "Count. " * 300}]}


@contextmanager
def _served():
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.terminate()


def _in_step(variant, job):
    if variant == "bare":
        return job
    from stallwatch import HttpLimits, Watchdog

    watchdog = Watchdog(http=HttpLimits() if variant == "limits" else None)

    def watched():
        with watchdog.run("job") as run, run.step("ask", kind="model"):
            job()

    return watched


@compared(*VARIANTS)
def httpx_stream(variant):
    import openai

    def job():
        assert sum(1 for _ in client.chat.completions.create(**QUESTION, stream=True)) == CHUNKS

    with _served() as url, openai.OpenAI(base_url=url, api_key="none") as client:
        yield _in_step(variant, job)


@contextmanager
def _requests(variant, stream):
    import requests

    def ask():
        with session.post(url, json=QUESTION | {"stream": stream}, stream=stream) as response:
            if stream:
                lines = response.iter_lines()
                assert len([json.loads(x[5:]) for x in lines if x[6:7] == b"{"]) == CHUNKS
            else:
                assert response.json()

    with _served() as url, requests.Session() as session:
        url += "/chat/completions"
        yield _in_step(variant, lambda: [ask() for _ in range(1 if stream else REQUESTS)])


@contextmanager
def _aiohttp(variant, stream):
    import aiohttp

    async def ask(session):
        async with session.post(url, json=QUESTION | {"stream": stream}) as response:
            if stream:
                lines = response.content
                assert len([json.loads(x[5:]) async for x in lines if x[6:7] == b"{"]) == CHUNKS
            else:
                assert await response.json()

    async def job():
        async with aiohttp.ClientSession() as session:
            for _ in range(1 if stream else REQUESTS):
                await ask(session)

    with _served() as url:
        url += "/chat/completions"
        yield _in_step(variant, lambda: asyncio.run(job()))


@compared(*VARIANTS)
def urllib3_stream(variant):
    with _requests(variant, True) as job:
        yield job


@compared(*VARIANTS)
def urllib3_small(variant):
    with _requests(variant, False) as job:
        yield job


@compared(*VARIANTS)
def aiohttp_stream(variant):
    with _aiohttp(variant, True) as job:
        yield job


@compared(*VARIANTS)
def aiohttp_small(variant):
    with _aiohttp(variant, False) as job:
        yield job


@compared("bare", "stallwatch")
def mcp_calls(variant):
    """200 calls of a tool on a stdio server."""
    import mcp

    async def serve():
        server = mcp.StdioServerParameters(command=sys.executable, args=[__file__, "mcp"])
        async with mcp.stdio_client(server) as streams, mcp.ClientSession(*streams) as session:
            await session.initialize()
            opened.set_result(session)
            await finished.wait()

    async def job():
        for _ in range(REQUESTS):
            assert not (await session.call_tool("echo", {"text": "word " * 200})).isError

    with closing(asyncio.new_event_loop()) as loop:
        opened, finished, serving = loop.create_future(), asyncio.Event(), loop.create_task(serve())
        session = loop.run_until_complete(opened)
        yield _in_step(variant, lambda: loop.run_until_complete(job()))
        finished.set()
        loop.run_until_complete(serving)


def _event(data):
    """Each event is an HTTP chunk of its own, which is the most work for an observer."""
    line = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(line), line)


def _token(number):
    choice = {"index": 0, "delta": {"content": f" {number}"}, "finish_reason": None}
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return json.dumps(chunk | {"choices": [choice]}, separators=(",", ":"))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        streams = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["stream"]
        body = self.server.stream if streams else _token("word " * 200).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        framing = ("Transfer-Encoding", "chunked") if streams else ("Content-Length", len(body))
        self.send_header(*framing)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _serve_http():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as listener:
        events = map(_event, [*map(_token, range(CHUNKS)), "[DONE]"])
        listener.stream = b"".join(events) + b"0\r\n\r\n"
        listener.handle_error = lambda *_: None  # a client may hang up at [DONE]
        print(listener.server_port, flush=True)
        listener.serve_forever()


def _serve_mcp():
    from mcp.server.fastmcp import FastMCP

    server = FastMCP("echo", log_level="ERROR")
    server.add_tool(lambda text: text, name="echo")
    server.run()


if __name__ == "__main__":
    _serve_mcp() if sys.argv[1:] else _serve_http()
