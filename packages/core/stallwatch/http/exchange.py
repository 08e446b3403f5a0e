"""One request on the wire: how far it has got, and what its content means for its step."""

from __future__ import annotations

from _socket import SHUT_RDWR, SocketType, dup
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from stallwatch.cpython.threads import monotonic
from stallwatch.http.content import EVENT_ENDS, ServerSentEvents, Sieve, sieve
from stallwatch.http.deadlines import Deadlines, Expired
from stallwatch.http.statuses import is_refusal, retry_after
from stallwatch.http.target import Target
from stallwatch.http.tokens import Tokens
from stallwatch.model.guard import fault, guarded
from stallwatch.tracking.steps import Step

BURST = 0.005  # events that come this soon after real content need no look
SKIPPING = 2.0  # seconds that skipping a keep-alive may take, on a busy machine


class Exchange:
    """`phase` is pool, connect, tls, sending, reply or body, and backoff once it has failed."""

    def __init__(self, target: Target, attempt: int, *, blocking: bool) -> None:
        self.target, self.attempt, self.blocking = target, attempt, blocking
        self.step: Step | None = None
        self.clock: Callable[[], float] = monotonic
        self.deadlines: Deadlines | None = None
        self.busy = True  # the program is waiting on it now
        self.stopped = False  # recovery wants it to end

        # What the library's module tells of it.
        self.phase = "reply"
        self.on_phase: Callable[[], None] | None = None
        self.timeouts: dict[str, float | None] = {}  # the client's own
        self.socket: Any = None  # that a thread blocks on, if no other request uses it
        self.shared = False  # its connection carries other requests too
        self.pool_holders: Callable[[], list[Exchange | None]] | None = None

        self.began = self.quiet_since = self.clock()
        self.status = 0  # that of the response, or the one that an error inside it stands for
        self.error_inside = False
        self.unpacked = False  # the chunks are seen after the library has unpacked them
        self.pause = 0.0  # what Retry-After asks for
        self.pieces = self.keep_alives = 0  # keep-alives since the last piece
        self._kept_alive_at = 0.0
        self.burst_until = 0.0  # until then, a reader may pass whole events on unseen
        self.tokens: Tokens | None = None  # if they are to be counted
        self._sieve = Sieve()

    @property
    def is_waited_on(self) -> bool:
        """Also in the moment in which a reader skips one more keep-alive."""
        return self.busy or (self.keep_alives > 1 and monotonic() < self._kept_alive_at + SKIPPING)

    @property
    def refused(self) -> bool:
        return is_refusal(self.status)

    @property
    def failure(self) -> str:
        return f"{'an error inside the reply, like ' * self.error_inside}HTTP {self.status}"

    def enter(self, phase: str) -> None:
        self.phase, self.quiet_since = phase, self.clock()
        if self.deadlines is not None:
            self.deadlines.enter(phase)
            if self.on_phase is not None:
                self.on_phase()

    def stop(self) -> bool:
        """Make the thread that waits on this give up. False if there is no way to wake it."""
        self.stopped = True
        if self.shared or self.phase == "backoff":
            return True  # it waits in slices
        if (sock := self.socket) is None or self.phase in ("connect", "tls"):
            return False
        # Through a descriptor of its own, since a gevent socket belongs to the program's thread.
        with suppress(OSError), closing(SocketType(fileno=dup(sock.fileno()))) as twin:
            twin.shutdown(SHUT_RDWR)
        return True

    def check(self) -> None:
        """Raises `Expired` if there is no more waiting to be done."""
        if self.stopped or (self.deadlines is not None and self.deadlines.nearest()[0] <= 0):
            raise Expired

    def responded(self, status: int, headers: Any, decoders: Any) -> None:
        """`decoders` is the module that will unpack the body."""
        self.phase, self.status, self.busy = "body", status, False
        with guarded("reading a response's headers"):
            seen = {"content-type": headers.get("content-type", "")} if self.unpacked else headers
            model = self.target.model and status < 300
            self._sieve = sieve(decoders, seen, model=model, tokens=self.tokens)
            self.pause = retry_after(headers) if self.refused else 0.0

    def saw(self, chunk: bytes) -> bool:
        """Take note of a chunk of the body. True if it brings real content."""
        self.burst_until = 0.0
        try:
            found = self._sieve(chunk)
        except Exception as error:
            fault("reading a chunk", error)
            found, self._sieve = True, Sieve(model=False)
        if self._sieve.error:
            self.status, self.error_inside = self._sieve.error, True
        if not found:
            self.keep_alives += 1
            self._kept_alive_at = monotonic()
            return False
        self.pieces += 1
        self.keep_alives = 0
        self.quiet_since = self.clock()
        if self.deadlines is not None:
            self.deadlines.content()
        return True

    def begin_burst(self, chunk: bytes) -> None:
        if type(self._sieve) is ServerSentEvents and chunk.endswith(EVENT_ENDS):
            self.burst_until = monotonic() + BURST

    def is_in_burst(self, chunk: bytes) -> bool:
        """Whether a chunk is whole events, right after real content, with no error among them."""
        return (
            monotonic() < self.burst_until and chunk.endswith(EVENT_ENDS) and b"rror" not in chunk
        )
