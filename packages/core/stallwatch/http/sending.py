"""The course of one request, whichever library sends it.

`send` awaits only its `Request` and `Reply`. A blocking library's never suspend, so a thread runs
the same coroutine to its end in one go.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, cast

from stallwatch.engine.engine import Engine
from stallwatch.http.attempts import Attempts
from stallwatch.http.deadlines import Expired
from stallwatch.http.errors import Library
from stallwatch.http.rules import Rules, rules_of
from stallwatch.http.target import Target
from stallwatch.http.waiting import SLICE, WAITING
from stallwatch.model.guard import guarded
from stallwatch.tracking.steps import current

MAX_HELD = 32 << 20  # bytes; the rest of a longer reply goes to the caller as it comes


class Reply(ABC):
    """A response whose headers have come. A subclass shows it each chunk of the body, in `note`."""

    def __init__(self, attempts: Attempts, response: Any, status: int, decoders: Any) -> None:
        self.attempts, self.exchange = attempts, attempts.exchange
        self.finished = False
        self.size = 0
        self.error_body = bytearray() if attempts.holds_back else None  # until it proves none
        self.exchange.responded(status, response.headers, decoders)

    @abstractmethod
    async def read_ahead(self) -> bool:
        """Wait for more of the body, and keep it for the caller. False if there is no room."""

    @abstractmethod
    async def drop(self) -> None:
        """Close the response, which the caller will never get."""

    def note(self, chunk: bytes | None) -> None:
        """A chunk has come, or with None, the end."""
        if chunk is not None:
            self.attempts.received(chunk)
            self.size += len(chunk) + 64  # what a dripped byte takes up in a list
            if self.error_body is not None:
                self.error_body += chunk
                if self.exchange.pieces and self.exchange.status < 400:
                    self.error_body = None
        elif self.exchange.stopped:  # a socket that was shut down reads like the end
            raise Expired
        elif not self.finished:
            self.finished = True
            self.attempts.ended()


class Request(Library):
    """One request of a library, which may go to the server several times."""

    @abstractmethod
    def target(self, *, in_model_step: bool) -> Target: ...

    @abstractmethod
    async def send(self, attempts: Attempts) -> tuple[Any, Reply]:
        """Make the attempt that has just begun. Returns at the response's headers."""

    def forbid_retry(self, response: Any) -> None:
        response.headers["x-should-retry"] = "false"


def attempts_for(request: Request, rules: Rules | None = None) -> Attempts | None:
    """None for a request that is no business of ours, or that an outer library has in hand."""
    step, outer = current(), WAITING.get()
    if step is None and rules is None:
        return None
    with guarded("looking at a request"):
        target = request.target(in_model_step=step is not None and step.kind == "model")
        if outer is not None and not outer.status and outer.target.host == target.host:
            return None
        if rules is None and step is not None:
            rules = rules_of(cast(Engine, step.run.host))
        return Attempts(request, target, step, rules)
    return None


def send_blocking(request: Request, attempts: Attempts) -> Any:
    try:
        send(request, attempts).send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a blocking library never suspends")


async def send(request: Request, attempts: Attempts) -> Any:
    while (instead := attempts.begin()) is None:
        response = reply = None
        token = WAITING.set(attempts.exchange)
        try:
            try:
                response, reply = await request.send(attempts)
            finally:
                with suppress(ValueError):  # a coroutine that is finalised in another context
                    WAITING.reset(token)
            body = await _hold(reply, response) if attempts.holds_back else None
        except BaseException as error:
            if reply is not None:
                await reply.drop()
            pause, reply = attempts.broke(error), None
        else:
            pause = attempts.responded(response.headers, body, finished=reply.finished)
        if pause is None and reply is None:
            return attempts.outcome()
        if pause is None:
            if attempts.forbids_retry:
                request.forbid_retry(response)
            return response
        if reply is not None:
            await reply.drop()
        await _back_off(attempts, pause)
    return instead


async def _hold(reply: Reply, response: Any) -> bytes | None:
    """Read up to the first real content, or all of a reply that the caller reads in one piece.

    Returns the body if it is an error, and has been read whole.
    """
    exchange, target = reply.exchange, reply.exchange.target
    is_json = response.headers.get("content-type", "").lower().startswith("application/json")
    whole = exchange.status >= 400 or (is_json and target.sdk and not target.wants_stream)
    while (whole or not exchange.pieces) and not (reply.finished or exchange.error_inside):
        exchange.busy = True
        has_room = reply.size < MAX_HELD and await reply.read_ahead()
        exchange.busy = False
        if not has_room:
            break
    body, reply.error_body = reply.error_body, None
    return bytes(body) if body is not None and (reply.finished or exchange.error_inside) else None


async def _back_off(attempts: Attempts, pause: float) -> None:
    with attempts.backing_off():
        if attempts.is_shut_out:
            return
        if not attempts.exchange.blocking:
            import anyio

            return await anyio.sleep(pause)
        while pause > 0 and not attempts.exchange.stopped:
            time.sleep(min(pause, SLICE))
            pause -= SLICE
