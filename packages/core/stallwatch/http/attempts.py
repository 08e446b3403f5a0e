"""Decides what follows from each attempt at a call. It does no I/O.

An attempt has a `begin`, and then either `broke` or `responded`. Each of those two returns the
pause before the next attempt, or None if there is none. The body of a response that has gone to
the caller ends in `closed`, after `cut` if it broke off.

An SDK's retry says so in a header. A framework's is the same request in the same model step, or in
a fresh step after library code caught the error. Both are attempts at the same call.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from math import inf
from pathlib import PurePath
from typing import Any, cast

from stallwatch.cpython.threads import monotonic
from stallwatch.engine.default import engine_of
from stallwatch.engine.engine import Engine
from stallwatch.http import errors, outcomes, wording
from stallwatch.http.calls import Call, Key
from stallwatch.http.deadlines import Deadlines, Expired
from stallwatch.http.errors import Library
from stallwatch.http.exchange import Exchange
from stallwatch.http.rules import MAX_PAUSE, Rules, backoff
from stallwatch.http.target import Target
from stallwatch.http.tokens import Tokens
from stallwatch.http.traffic import Traffic, retried_by_framework
from stallwatch.model.guard import guarded
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain
from stallwatch.tracking.steps import Step, current

COMPARED_CHUNKS = 4  # a reply that starts like an earlier one counts as new after so many

_last_failed: ContextVar[Call | None] = ContextVar("stallwatch_call", default=None)


class Attempts:
    """One request from the client, which may go to the server several times."""

    exchange: Exchange  # the latest attempt

    def __init__(
        self, library: Library, target: Target, step: Step | None, rules: Rules | None
    ) -> None:
        self._library, self.target, self._step, self._rules = library, target, step, rules
        self.limits = limits = rules.limits_for(target) if rules else None
        self._breakers = rules.breakers if rules and limits and limits.breaker_failures else None
        self._may_resend = bool(rules and limits and rules.may_resend(target))
        # Whether the caller gets a response only once it can no longer call for a retry.
        self.holds_back = self._may_resend and target.model
        self.call = _call_of(target, (target.fingerprint, target.account() if limits else 0), step)
        self._traffic: Traffic | None = None
        self._settled = self._handed_over = self._cleans_up = False
        target.drop_content()

    @property
    def busy(self) -> bool:
        return self.exchange.busy

    @property
    def forbids_retry(self) -> bool:
        return self.call.spent and self.target.sdk and self.exchange.status >= 400

    @property
    def is_shut_out(self) -> bool:
        """Whether the breaker has opened, so that there is no point in a pause."""
        return self._breakers is not None and self._breakers.is_open(self.target.origin)

    def publish(self, incident: Incident) -> None:
        with guarded("reporting on a circuit breaker"):
            own = None if self._step is None else cast(Engine, self._step.run.host)
            ((self._rules and self._rules.engine) or own or engine_of(None)).publish(incident)

    def begin(self) -> Any:
        """Set up the next attempt. If it must not be sent, raise or return what stands for it."""
        step, call, target = self._step, self.call, self.target
        if step is not None and step.stopped:
            # A retry can sit in an `except` block too, but the same write again is no clean-up.
            is_new = target.fingerprint not in Traffic.of(step).cut
            if (stop := step.stop_error(new_work=is_new)) is not None:
                return outcomes.stopped(stop, self._library, target)
            self._cleans_up = True
        number = max(call.sent, target.sdk_retries) + 1
        self.exchange = exchange = Exchange(target, number, blocking=self._library.blocking)
        self._settled, self._fingerprint = False, target.fingerprint
        self.join(step)
        if self._traffic is not None:
            self._traffic.asking(exchange)
        if self.limits is not None:
            if call.spent:
                self._note_failure(call.reason)
                return self.outcome()
            try:
                if self._breakers is not None:
                    self._breakers.admit(target.origin, self)
            except errors.CircuitOpen as error:
                self._note_failure("its circuit breaker is open")
                return outcomes.ours(error, "connect", True, self._library, target)
            exchange.deadlines = Deadlines(self.limits, call.began)
        if step and step.run.usage and target.generates and step.kind != "model":  # a bare SDK
            exchange.tokens = Tokens()
            if not call.sent:
                step.run.usage.note_call(step, "model")
        call.sent += 1
        return None

    def outcome(self) -> Any:
        """Raise or return the last failure."""
        assert self.call.repeat is not None
        return self.call.repeat(self._library, self.target)

    def join(self, step: Step | None) -> None:
        """Add the attempt to a step's traffic. A stream belongs to the step that reads it."""
        if step is None:
            return
        exchange = self.exchange
        if exchange.step is None:
            exchange.clock = step.run.clock
            exchange.began = exchange.quiet_since = exchange.clock()
        self._leave()
        exchange.step, self._traffic = step, Traffic.of(step)
        self._traffic.exchanges[exchange] = None

    def _leave(self) -> None:
        if self._traffic is not None:
            self._traffic.exchanges.pop(self.exchange, None)

    @contextmanager
    def backing_off(self) -> Iterator[None]:
        """The step is still inside its request."""
        exchange = self.exchange
        exchange.phase, exchange.busy = "backoff", True
        if self._traffic is not None:
            self._traffic.exchanges[exchange] = None
        try:
            yield
        finally:
            exchange.busy = False
            self._leave()

    def responded(self, headers: Any, body: bytes | None, *, finished: bool) -> float | None:
        """There is a response. `body` is that of an error, if it has been read."""
        exchange, pause = self.exchange, None
        if exchange.status >= 400:
            wish = headers.get("x-should-retry")
            worth = wish == "true" or (exchange.refused and wish != "false")
            pause = self._plan(worth and exchange.status != 501, exchange.pause)
            # Being told to slow down is no outage, unless it has cost a call all its attempts.
            self._rejected(counts=exchange.status != 429 or pause is None)
            if self.limits is not None:
                self.call.repeat = outcomes.copier(exchange, headers, body)
        self._handed_over = pause is None
        if self._handed_over and finished:
            self.closed()
        return pause

    def received(self, chunk: bytes) -> None:
        """A chunk of the body has come."""
        exchange = self.exchange
        if exchange.saw(chunk) and not (exchange.refused or exchange.error_inside):
            if exchange.pieces == 1 and self._breakers is not None:
                self._breakers.answered(self.target.origin, self, in_full=False)
            self._report(chunk)
            if exchange.pieces > COMPARED_CHUNKS:
                exchange.begin_burst(chunk)
        elif exchange.error_inside and self._handed_over and not self._settled:
            self._rejected(counts=True)

    def ended(self) -> None:
        """The body is at its end."""
        exchange = self.exchange
        if not (exchange.pieces or exchange.keep_alives or exchange.refused):
            self._report(b"")  # an empty reply, such as a 204, is an answer too
        self.closed()

    def _report(self, chunk: bytes) -> None:
        exchange = self.exchange
        if exchange.blocking and exchange.step is not None and exchange.step.closed:
            self.join(current())
        if (step := exchange.step) is None or self._traffic is None:
            return
        if exchange.pieces <= COMPARED_CHUNKS:
            self._fingerprint = hash((self._fingerprint, chunk))
            if not self._traffic.answered(exchange, self._fingerprint):
                return step.note_life()  # the same answer to the same question is polling
        step.streamed()

    def closed(self) -> None:
        """The caller's response has been read or dropped."""
        if not self._handed_over:
            return
        exchange = self.exchange
        if (tokens := exchange.tokens) is not None and exchange.step is not None:
            exchange.tokens = None
            exchange.step.count_tokens(tokens.total)
        if not self._settled and self._breakers is not None:
            if exchange.pieces or not exchange.keep_alives:
                self._breakers.answered(self.target.origin, self, in_full=exchange.status < 400)
            else:
                self._breakers.withdraw(self.target.origin, self)
        self._settle()

    def broke(self, error: BaseException) -> float | None:
        """No response can be had from this attempt. Without a pause, `outcome` stands for it.

        An error that isn't the network's is raised.
        """
        call, phase = self.call, self.exchange.phase
        if (stop := self._stop_behind(error)) is not None:
            self._stopped()
            call.repeat = partial(outcomes.stopped, stop)
            return None
        ours = self._deadline_error(error)
        if ours is None and not isinstance(error, self._library.network_errors):
            self._fail(None)
            raise error
        pause = self._plan(phase != "pool", 0.0)
        if ours is None:
            call.repeat = partial(outcomes.theirs, error, call.sent)
        else:
            # botocore can sign a request anew, which we can't.
            final = call.spent or not (self._may_resend and self.target.expires < inf)
            call.repeat = partial(outcomes.ours, ours, phase, final)
        self._fail(None if phase == "pool" else self._reason(error, ours))
        if pause is None and ours is None:
            raise error
        return pause

    def cut(self, error: BaseException) -> BaseException:
        """The body broke off in the caller's hands. Returns the error to raise."""
        call, exchange, target = self.call, self.exchange, self.target
        if (stop := self._stop_behind(error)) is not None:
            self._stopped()
            return stop
        ours = self._deadline_error(error)
        if ours is None and not isinstance(error, self._library.network_errors):
            self._fail(None)
            return error
        reason = self._reason(error, ours)
        if self.limits is not None:
            self._plan(False, 0.0)
            call.spent |= exchange.pieces > 0 and target.model  # nothing is delivered twice
            failure = ours or errors.AttemptsUsedUp(
                f"stallwatch: {target} broke off mid-reply ({reason}), and is not sent again"
            )
            call.repeat = partial(outcomes.ours, failure, "body", True)
        if not self._settled:
            self._fail(reason)
        if ours is None:
            return error
        # The openai and anthropic SDKs would replace the message of a native error.
        return ours if target.sdk and not target.botocore else self._library.native(ours, "body")

    def _stop_behind(self, error: BaseException) -> BaseException | None:
        """The error of the stop that has ended this attempt, if one has."""
        exchange, step = self.exchange, self.exchange.step
        if exchange.stopped and isinstance(error, Exception | Expired):
            return (step and step.stop_error()) or TimeoutError("stallwatch stopped this request")
        if step is None or not step.interrupted or self._cleans_up:
            return None
        # On a shared connection, recovery stops a task with a plain cancellation.
        task = asyncio.current_task() if exchange.shared and not exchange.blocking else None
        cancelled = isinstance(error, asyncio.CancelledError) and task and task.cancelling() == 1
        return step.stop_error() if cancelled or isinstance(error, Exception) else None

    def _stopped(self) -> None:
        if self._traffic is not None and not self.target.reads:
            self._traffic.cut.add(self.target.fingerprint)
        self._fail(None)

    def _deadline_error(self, error: BaseException) -> errors.DeadlineExceeded | None:
        exchange, deadlines = self.exchange, self.exchange.deadlines
        if deadlines is None:
            return None
        timed_out = isinstance(error, self._library.timeout_errors) and deadlines.passed
        if not (timed_out or isinstance(error, Expired)):
            return None
        name = deadlines.nearest()[1]
        flowing = name == "total" and exchange.pieces
        state = "the reply had not ended" if flowing else wording.state(exchange, exchange.clock())
        return errors.DeadlineExceeded(
            f"stallwatch: {self.target} passed its {name} deadline of "
            f"{getattr(self.limits, name):g}s on attempt {self.call.sent}: {state}"
        )

    def _reason(self, error: BaseException, ours: Exception | None) -> str:
        if ours is None or self.exchange.deadlines is None:
            return type(error).__name__  # its message may quote a header or a URL
        return f"the {self.exchange.deadlines.nearest()[1]} deadline"

    def _plan(self, worth_retrying: bool, asked: float) -> float | None:
        call, limits, target = self.call, self.limits, self.target
        if limits is None:
            return None
        pause = backoff(call.sent, asked)
        then = monotonic() + pause
        late = then >= call.began + (limits.total or inf) or asked > MAX_PAUSE
        over = call.sent >= limits.attempts or late
        # An SDK for something other than a model keeps the retries that it makes itself.
        call.spent = over and (target.model or call.sent > 1 + target.sdk_retries)
        resends = worth_retrying and self._may_resend and not over and then < target.expires
        return pause if resends else None

    def _rejected(self, *, counts: bool) -> None:
        if self.exchange.refused:
            self._fail(self.exchange.failure, counts=counts)
        else:
            self._remember(self.exchange.failure)

    def _fail(self, reason: str | None, *, counts: bool = True) -> None:
        """End an attempt. Without a reason, the server had no part in its failure."""
        if (breakers := self._breakers) is not None:
            if reason is not None and counts:
                run = plain(self._step.run.name if self._step else PurePath(sys.argv[0]).name)
                breakers.failed(self.target.origin, self, reason, run)
            else:
                breakers.withdraw(self.target.origin, self)
        if reason is not None:
            self.call.failed_at = monotonic()
            self._note_failure(reason)
        self._settle()

    def _note_failure(self, reason: str) -> None:
        self._remember(reason)
        self._settle()
        if self._traffic is not None:
            with guarded("counting a refusal"):
                self._traffic.refused(self.exchange, reason)

    def _settle(self) -> None:
        self._settled, self.exchange.busy, self.exchange.socket = True, False, None
        self._leave()

    def _remember(self, reason: str) -> None:
        """The call has failed, so the next request may be a retry of it."""
        self.call.reason = reason
        _last_failed.set(self.call)
        if self._traffic is not None and self.target.model:
            self._traffic.last_call = self.call


def _call_of(target: Target, key: Key, step: Step | None) -> Call:
    """The call that this request is another attempt at, or else a new one."""
    call = last = _last_failed.get()
    if last is not None:
        _last_failed.set(None)
    if not target.sdk_retries:
        call = retried_by_framework(key, step) if step is not None and target.model else None
        if call is not None:  # it may have done other work in between
            call.began = monotonic()
    if call is None or call.target.fingerprint != target.fingerprint:
        return Call(target, key)
    call.target, call.raised = target, None
    return call
