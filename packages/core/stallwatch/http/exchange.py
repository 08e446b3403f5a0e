"""One request on the wire: how far it has got, and what its content means for its step."""

from __future__ import annotations

import time
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from stallwatch.http.content import EVENT_ENDS, Events, sieve
from stallwatch.http.headers import Target, is_refusal, retry_after
from stallwatch.http.traffic import Traffic
from stallwatch.model.guard import fault, guarded
from stallwatch.tracking.steps import Step, current

if TYPE_CHECKING:
    from stallwatch.http.deadlines import Deadlines

KEY = "stallwatch"  # the request extension that holds its exchange
BURST = 0.005  # events that come this soon after real content need no look
COMPARED_CHUNKS = 4  # a reply that starts like an earlier one counts as new after so many

_PHASES = {
    "connect_tcp.started": "connect",
    "connect_unix_socket.started": "connect",
    "start_tls.started": "tls",
    "send_connection_init.started": "sending",
    "send_request_headers.started": "sending",
    "receive_response_headers.started": "reply",
}


class Exchange:
    """`phase` is pool, connect, tls, sending, reply or body, and backoff once it has failed."""

    def __init__(self, library: Any, target: Target, transport: Any, attempt: int) -> None:
        self.library, self.target, self.attempt = library, target, attempt
        self.pool: Any = getattr(transport, "_pool", None)
        self.phase = "reply" if self.pool is None else "pool"
        self.busy = True  # the program is waiting on it now
        self.thread = get_ident()
        self.timeouts: dict[str, float | None] = {}  # the client's own
        self.deadlines: Deadlines | None = None
        self.step: Step | None = None
        self.traffic: Traffic | None = None
        self.clock: Callable[[], float] = time.monotonic
        self.began = self.quiet_since = self.clock()
        self.status = self.pieces = self.keep_alives = 0  # keep-alives since the last piece
        self.pause = 0.0  # what Retry-After asks for
        self.burst_until = 0.0  # until then, a reader may pass whole events on unseen
        self.refused = self.aborted = False
        self._has_content: Callable[[bytes], bool] = bool
        self._mark = target.mark
        self._own_trace: Any = None

    def join(self, step: Step | None) -> None:
        """Make this a part of a step's traffic. A stream belongs to the step that reads it."""
        if step is None:
            return
        if self.step is None:
            self.clock = step.run.clock
            self.began = self.quiet_since = self.clock()
        self.leave()
        self.step, self.traffic = step, Traffic.of(step)
        self.traffic.exchanges[self] = None

    def leave(self) -> None:
        if self.traffic is not None:
            self.traffic.exchanges.pop(self, None)

    def extensions(self, own: dict[str, Any], *, awaited: bool) -> dict[str, Any]:
        """The request's extensions, with httpcore's `trace` set to report the phases."""
        self.timeouts, self._own_trace = own.get("timeout", {}), own.get("trace")
        extensions = {**own, KEY: self, "trace": self._atrace if awaited else self._trace}
        if self.deadlines is not None:
            extensions["timeout"] = self.deadlines.timeouts(self.timeouts)
        return extensions

    def _trace(self, event: str, info: dict[str, Any]) -> Any:
        if phase := _PHASES.get(event.partition(".")[2]):
            if getattr(info.get("request"), "method", None) == b"CONNECT":
                phase = "connect"  # still at the proxy
            self.phase, self.quiet_since = phase, self.clock()
            if self.deadlines is not None:
                self.deadlines.enter(phase)
        return None if self._own_trace is None else self._own_trace(event, info)

    async def _atrace(self, event: str, info: dict[str, Any]) -> None:
        if (theirs := self._trace(event, info)) is not None:
            await theirs

    def responded(self, response: Any) -> None:
        self.phase, self.status, self.busy = "body", response.status_code, False
        self.refused = is_refusal(self.status)
        with guarded("reading a response's headers"):
            self._has_content = sieve(self.library, response.headers, model=self.target.model)
            self.pause = retry_after(response.headers) if self.refused else 0.0

    def saw(self, chunk: bytes) -> None:
        self.burst_until = 0.0
        try:
            if not self._has_content(chunk):
                self.keep_alives += 1
                return
        except Exception as error:
            fault("reading a chunk", error)
            self._has_content = bool
        self.pieces += 1
        self.keep_alives = 0
        self.quiet_since = self.clock()
        if self.deadlines is not None:
            self.deadlines.content()
        self._report(chunk)
        between_events = type(self._has_content) is Events and chunk.endswith(EVENT_ENDS)
        if between_events and self.pieces > COMPARED_CHUNKS:
            self.burst_until = time.monotonic() + BURST

    def ended(self) -> None:
        if not self.pieces and not self.keep_alives:
            self._report(b"")  # an empty reply, such as a 204, is an answer too

    def _report(self, chunk: bytes) -> None:
        if self.step is not None and self.step.closed:
            self.join(current())
        step, traffic = self.step, self.traffic
        if step is None or traffic is None or self.refused:
            return
        if self.pieces <= COMPARED_CHUNKS:
            self._mark = hash((self._mark, chunk))
            if not traffic.answered(self, self._mark):
                step.alive = self.clock()  # the same answer to the same question is polling
                return
        step.streamed()
