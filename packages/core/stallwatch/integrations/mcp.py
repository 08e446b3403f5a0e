"""Watches the requests of `mcp` client sessions, whatever the framework and the transport.

A step that waits for a server is described by the server's own name and the request's method. Its
command line, its URL's path and the request's arguments are never shown.

A server reports progress only if the request has a token. One that has none is given a token of
ours, and the notifications for that token are kept from the program, which didn't ask for them.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from math import inf
from typing import Any
from urllib.parse import urlsplit

from stallwatch.cpython.patches import LibraryPatch, replaced
from stallwatch.cpython.threads import monotonic
from stallwatch.cpython.variables import local
from stallwatch.engine.hooks import hookimpl
from stallwatch.model.durations import spoken
from stallwatch.model.fields import Explanation
from stallwatch.model.guard import guarded
from stallwatch.model.names import plain
from stallwatch.tracking.calls import Call
from stallwatch.tracking.steps import current

OWN_TOKEN = "stallwatch-"
_REPORTS_PROGRESS = ("tools/call", "resources/read", "prompts/get")
_NAMES_ITS_SUBJECT = ("tools/call", "prompts/get")  # a resource's URI may be private

_numbers = itertools.count(1)


class _Request(Call):
    def __init__(self, session: Any, server: _Server, message: Any, timeout: Any) -> None:
        self.session, self.server, self.step = session, server, current()
        self.clock = monotonic if self.step is None else self.step.run.clock
        self.method = message.method
        self.subject = message.params.name if self.method in _NAMES_ITS_SUBJECT else None
        self.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        self.token: object = None
        self.task: object = None
        self.quiet_since, self.reports = self.clock(), 0
        self._last_report: object = None

    def progressed(self, *report: object) -> None:
        """A report that says nothing new is only a sign of life."""
        if (step := self.step) is None or step.closed:
            return
        if report == self._last_report:
            return step.note_life()
        self._last_report, self.reports, self.quiet_since = report, self.reports + 1, self.clock()
        step.streamed()

    def explain(self) -> Explanation:
        name = self.server.name or getattr(getattr(self.session, "server_info", None), "name", None)
        host, pid = _transport_of(self.session)
        who = f'the MCP server "{plain(name)}"' if name else "an MCP server"
        who += f" at {host}" if host else f" (process {pid})" if pid else ""
        what = plain(self.method) + (f' "{plain(self.subject)}"' if self.subject else "")
        quiet = spoken(self.clock() - self.quiet_since)
        if self.reports:
            state = f"it reported progress {self.reports}×, but none for {quiet}"
        else:
            state = f"it has reported no progress in {quiet}"
        advice = "look at that server's log"
        if self.method == "initialize":
            state, advice = f"it has not started up in {quiet}", "check that the server starts"
        if self.timeout is None:
            limit = "the session has no read timeout"
            advice += "; read_timeout_seconds on the session bounds this wait"
        else:
            limit = f"the read timeout is {spoken(self.timeout)}"
        return Explanation(
            f"waits for {who} to answer {what}; {state}, and {limit}",
            advice,
            reason="mcp_reply",
            peer=host or (plain(name) if name else None),
            kind="mcp",
        )


class _Server:
    """What is known of the server behind one session."""

    def __init__(self, session: Any) -> None:
        self.name: str | None = None
        self.requests: dict[_Request, None] = {}
        self._listening = False

    def listen(self, session: Any) -> None:
        """Come between the session and two of the program's callbacks."""
        if self._listening:
            return
        self._listening = True
        session._message_handler = functools.partial(self._on_message, session._message_handler)
        asks = session._elicitation_callback
        # The session tells the server that it can ask a person if this isn't the default.
        if getattr(asks, "__name__", "") != "_default_elicitation_callback":
            session._elicitation_callback = functools.partial(self._on_question, asks)

    async def _on_message(self, handler: Any, message: Any) -> None:
        with guarded("reading an MCP notification"):
            notification = getattr(message, "root", message)
            if getattr(notification, "method", None) == "notifications/progress":
                report = notification.params
                token = getattr(report, "progress_token", getattr(report, "progressToken", None))
                for request in list(self.requests):
                    if request.token == token:
                        request.progressed(report.progress, report.total, report.message)
                if isinstance(token, str) and token.startswith(OWN_TOKEN):
                    return
        await handler(message)

    async def _on_question(self, ask: Any, *args: Any, **options: Any) -> Any:
        """The server has a question for a person, and its requests wait for the answer."""
        steps = {request.step for request in self.requests} or {current()}
        with ExitStack() as pauses:
            for step in filter(None, steps):
                pauses.enter_context(step.paused(human=True))
            return await ask(*args, **options)


_servers: weakref.WeakKeyDictionary[Any, _Server] = weakref.WeakKeyDictionary()


@contextmanager
def _waiting(request: _Request) -> Iterator[None]:
    request.server.requests[request] = None
    if (step := request.step) is not None:
        step.run.blocked_in[request] = step
    try:
        yield
    except BaseException:
        if str(request.token).startswith(OWN_TOKEN):
            _allow_late_reports(request.session)
        raise
    finally:
        del request.server.requests[request]
        if step is not None:
            step.run.blocked_in.pop(request, None)


def _allow_late_reports(session: Any) -> None:
    """The server still reports on a request that was given up. In mcp 1, a message that comes while
    the session closes makes the transport raise, so let such messages go into its buffer."""
    with suppress(AttributeError):
        state = session._read_stream._state
        state.open_receive_channels += 1
        state.max_buffer_size = inf


def explain_mcp_wait(task: object) -> Explanation | None:
    """The MCP request that a task waits on, for a framework that starts a session in a task of
    its own, outside any step."""
    requests = (each for server in list(_servers.values()) for each in list(server.requests))
    return next((request.explain() for request in requests if request.task is task), None)


def _prepare(session: Any, arguments: dict[str, Any]) -> _Request:
    """Make the record of a request, and change its `arguments` so that its progress reaches us."""
    message = getattr(arguments["request"], "root", arguments["request"])  # mcp 1 wraps it
    server = _servers.get(session) or _servers.setdefault(session, _Server(session))
    timeout = arguments.get("request_read_timeout_seconds") or session._session_read_timeout_seconds
    request = _Request(session, server, message, timeout)
    with suppress(RuntimeError):  # under trio
        request.task = asyncio.current_task()
    if request.step is None or request.method not in _REPORTS_PROGRESS:
        return request
    server.listen(session)
    if (callback := arguments.get("progress_callback")) is not None:

        async def on_progress(*report: Any) -> None:
            with guarded("noting an MCP server's progress"):
                request.progressed(*report)
            await callback(*report)

        arguments["progress_callback"] = on_progress
        return request
    params = message.params
    meta = {key: value for key, value in dict(params.meta or {}).items() if value is not None}
    request.token = meta.get("progressToken", meta.get("progress_token"))
    if request.token is None:
        request.token = meta["progressToken"] = f"{OWN_TOKEN}{next(_numbers)}"
        params = params.model_copy(update={"meta": getattr(params, "Meta", dict)(**meta)})
        ours, theirs = message.model_copy(update={"params": params}), arguments["request"]
        arguments["request"] = ours if theirs is message else type(theirs)(ours)
    return request


def _patched(library: Any) -> Any:
    original = library.ClientSession.send_request
    names = list(inspect.signature(original).parameters)[1:]

    @functools.wraps(original)
    async def send_request(session: Any, *args: Any, **options: Any) -> Any:
        request, arguments = None, dict(zip(names, args, strict=False)) | options
        with guarded("looking at an MCP request"):
            if current() is not None or _is_handshake(arguments.get("request")):
                request = _prepare(session, arguments)
        if request is None:
            return await original(session, *args, **options)
        with _waiting(request):
            result = await original(session, **arguments)
        with guarded("reading an MCP server's answer"):
            if (about := getattr(result, "serverInfo", None)) and request.method == "initialize":
                request.server.name = about.name
            if request.step is not None:
                request.step.note_life()
        return result

    return replaced(library.ClientSession, "send_request", send_request)


def _is_handshake(request: Any) -> bool:
    return getattr(getattr(request, "root", request), "method", None) == "initialize"


def _transport_of(session: Any) -> tuple[str | None, int | None]:
    """The server's host or its process, as the task that writes to it has them."""
    with suppress(AttributeError, ValueError):  # a transport that we don't know
        stream = getattr(session, "_dispatcher", session)._write_stream
        for receiver in list(getattr(stream, "_inner", stream)._state.waiting_receivers.values()):
            writer = receiver.task_info.coro
            while (frame := getattr(writer, "cr_frame", None)) is not None:
                if (process := local(frame, "process")) is not None:
                    return None, process.pid
                if url := local(frame, "endpoint_url") or getattr(
                    local(frame, "self"), "url", None
                ):
                    return plain(urlsplit(str(url)).netloc.rpartition("@")[2]), None
                writer = writer.cr_await
    return None, None


# The adapter kit holds this too, since a server gives its name only once, often before there is a
# watchdog.
sessions = LibraryPatch("mcp.client.session", _patched)


@hookimpl
def stallwatch_prepare(engine: object) -> None:
    sessions.hold(engine)
