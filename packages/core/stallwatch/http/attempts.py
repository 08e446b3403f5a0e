"""Decides what follows from each attempt at a call. It does no I/O."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from pathlib import PurePath
from typing import Any

from stallwatch.engine.default import engine_of
from stallwatch.engine.engine import Engine
from stallwatch.http import errors, wording
from stallwatch.http.calls import Call
from stallwatch.http.deadlines import Deadlines, Expired
from stallwatch.http.exchange import Exchange
from stallwatch.http.headers import Target
from stallwatch.http.rules import MAX_PAUSE, Rules, backoff
from stallwatch.model.guard import guarded
from stallwatch.model.incident import Incident
from stallwatch.model.names import plain
from stallwatch.tracking.steps import Step

SDK_RETRIES = 2  # their default; an SDK that goes on for longer is told to stop

_TIMEOUTS = {"pool": "PoolTimeout", "connect": "ConnectTimeout", "tls": "ConnectTimeout"}


class Attempts:
    """One request from the client, which may go to the server several times."""

    exchange: Exchange  # the latest attempt

    def __init__(
        self,
        library: Any,
        transport: Any,
        request: Any,
        step: Step | None,
        rules: Rules | None,
        engine: Engine | None,
    ) -> None:
        self.library, self._transport, self._step = library, transport, step
        self.target = target = Target(request, in_model_step=bool(step and step.kind == "model"))
        self.call, self._engine = Call.of(target, step), engine
        self.limits = limits = rules.limits_for(target) if rules else None
        self._breakers = rules.breakers if rules and limits and limits.breaker_failures else None
        self._may_resend = bool(rules and limits and rules.may_resend(target))
        self._settled = False

    @property
    def busy(self) -> bool:
        return self.exchange.busy

    @property
    def holds_back(self) -> bool:
        """Whether the caller gets a response only once it can no longer call for a retry."""
        return self.limits is not None and self.target.model and self._may_resend

    def publish(self, incident: Incident) -> None:
        with guarded("reporting on a circuit breaker"):
            (self._engine or engine_of(None)).publish(incident)

    def begin(self) -> Any:
        """Set up the next attempt. If it must not be sent, raise or return what stands for it."""
        step, call, limits = self._step, self.call, self.limits
        if step is not None and step.order is not None and step.order.fired:
            step.heartbeat()
        number = max(call.sent, self.target.sdk_retries) + 1
        self.exchange = exchange = Exchange(self.library, self.target, self._transport, number)
        self._settled = False
        exchange.join(step)
        if exchange.traffic is not None:
            exchange.traffic.asking(exchange)
        if limits is not None:
            if call.spent:
                self._note_failure(call.reason)
                exchange.leave()
                return self.outcome()
            try:
                if self._breakers is not None:
                    self._breakers.admit(self.target.origin, self)
            except errors.CircuitOpen as error:
                self._note_failure("its circuit breaker is open")
                exchange.leave()
                return _deliver(self.library, self.target.sdk, error, "ConnectError")
            exchange.deadlines = Deadlines(limits, call.began)
        call.sent += 1
        return None

    def outcome(self) -> Any:
        """Raise or return the last failure."""
        assert self.call.repeat is not None
        return self.call.repeat()

    @property
    def is_shut_out(self) -> bool:
        """Whether the breaker has opened, so that there is no point in a pause."""
        return self._breakers is not None and self._breakers.is_open(self.target.origin)

    @contextmanager
    def backing_off(self) -> Iterator[None]:
        """The step is still inside its request."""
        exchange = self.exchange
        exchange.phase, exchange.busy = "backoff", True
        if exchange.traffic is not None:
            exchange.traffic.exchanges[exchange] = None
        try:
            yield
        finally:
            exchange.busy = False
            exchange.leave()

    def content_began(self) -> None:
        if self._breakers is not None and not self.exchange.refused:
            self._breakers.answered(self.target.origin, self, in_full=False)

    def closed(self) -> None:
        """The response has been read or dropped."""
        exchange = self.exchange
        exchange.busy = False
        exchange.leave()
        if not self._settled and self._breakers is not None:
            if exchange.status and (exchange.pieces or not exchange.keep_alives):
                self._breakers.answered(self.target.origin, self, in_full=exchange.status < 400)
            else:
                self._breakers.withdraw(self.target.origin, self)
        self._settled = True

    def rejected(self, response: Any, body: bytes | None) -> float | None:
        """The response has an error status. Returns the pause before a retry, if there is one."""
        exchange, status = self.exchange, response.status_code
        wish = response.headers.get("x-should-retry")
        worth = wish == "true" or (exchange.refused and wish != "false" and status != 501)
        pause = self._plan(worth, exchange.pause)
        if exchange.refused:
            # Being told to slow down is no outage, unless it has cost a call all its attempts.
            self._fail(f"HTTP {status}", counts=status != 429 or pause is None)
        else:
            self._remember(f"HTTP {status}")
        if self.limits is not None:
            self.call.repeat = _copier(self.library, response, body)
            if self.call.spent and self.target.sdk:
                response.headers["x-should-retry"] = "false"
        return pause

    def broke(self, error: BaseException) -> float | None:
        """No response can be had from this attempt. Returns the pause before a retry, if any.

        Without one, `outcome` stands for it. An error that isn't the network's is raised.
        """
        library, call = self.library, self.call
        ours = self._deadline_error(error)
        if ours is None and not isinstance(error, self._network_errors):
            self._fail(None)
            raise error
        at_server = self.exchange.phase != "pool"
        pause = self._plan(at_server, 0.0)
        if ours is not None:
            native = _TIMEOUTS.get(self.exchange.phase, "ReadTimeout")
            call.repeat = partial(_deliver, library, self.target.sdk, ours, native)
        else:
            call.repeat = partial(_raise_again, library, call, error)
        self._fail(self._reason(error, ours) if at_server else None, counts=True)
        if pause is None and ours is None:
            raise error
        return pause

    def cut(self, error: BaseException) -> BaseException:
        """The body broke off in the caller's hands. Returns the error to raise."""
        library, call, exchange = self.library, self.call, self.exchange
        ours = self._deadline_error(error)
        if ours is None and not isinstance(error, self._network_errors):
            self._fail(None)
            return error
        reason = self._reason(error, ours)
        if self.limits is not None:
            self._plan(False, 0.0)
            call.spent |= exchange.pieces > 0 and self.target.model  # nothing is delivered twice
            failure = ours or errors.AttemptsUsedUp(
                f"stallwatch: {self.target} broke off mid-reply ({reason}), and is not sent again"
            )
            call.repeat = partial(_deliver, library, self.target.sdk, failure, "ReadError")
        if not self._settled:
            self._fail(reason, counts=True)
        if ours is None:
            return error
        # An SDK would replace the message of one of the library's own errors.
        return ours if self.target.sdk else errors.as_native(library, ours, "ReadTimeout")

    @property
    def _network_errors(self) -> tuple[type[Exception], ...]:
        library = self.library
        names = ("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError")
        return tuple(getattr(library, name) for name in names)

    def _deadline_error(self, error: BaseException) -> errors.DeadlineExceeded | None:
        exchange, deadlines = self.exchange, self.exchange.deadlines
        if deadlines is None:
            return None
        timed_out = isinstance(error, self.library.TimeoutException) and deadlines.passed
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
        deadlines = self.exchange.deadlines
        return f"the {deadlines.nearest()[1]} deadline" if ours and deadlines else _name(error)

    def _plan(self, worth_retrying: bool, asked: float) -> float | None:
        call, limits = self.call, self.limits
        if limits is None:
            return None
        pause = backoff(call.sent, asked)
        left = call.began + (limits.total or inf) - time.monotonic()
        over = call.sent >= limits.attempts or pause >= left or asked > MAX_PAUSE
        # An SDK for something other than a model keeps the retries that it makes itself.
        call.spent = over and (self.target.model or call.sent > 1 + self.target.sdk_retries)
        return pause if worth_retrying and self._may_resend and not over else None

    def _fail(self, reason: str | None, *, counts: bool = False) -> None:
        """End an attempt. Without a reason, the server had no part in its failure."""
        self._settled = True
        if (breakers := self._breakers) is not None:
            if reason is not None and counts:
                step = self._step
                run = plain(step.run.name if step else PurePath(sys.argv[0]).name)
                breakers.failed(self.target.origin, self, reason, run)
            else:
                breakers.withdraw(self.target.origin, self)
        if reason is not None:
            self.call.failed_at = time.monotonic()
            self._note_failure(reason)
        self.exchange.busy = False
        self.exchange.leave()  # reading an error's body joins the step again

    def _note_failure(self, reason: str) -> None:
        exchange = self.exchange
        self._remember(reason)
        if exchange.traffic is not None:
            with guarded("counting a refusal"):
                exchange.traffic.refused(exchange, reason)

    def _remember(self, reason: str) -> None:
        self.call.reason = reason
        self.call.remember(self.exchange.traffic)


def _name(error: BaseException) -> str:
    return type(error).__name__  # its message may quote a header or a URL


def _deliver(library: Any, sdk: bool, error: Exception, native: str) -> Any:
    if sdk:
        return errors.as_response(library, error)
    raise errors.as_native(library, error, native) from None


def _raise_again(library: Any, call: Call, error: BaseException) -> Any:
    """An SDK that runs out of retries raises its own kind of error, which its user may catch."""
    if call.target.sdk_retries <= SDK_RETRIES:
        raise error.with_traceback(None)
    message = f"stallwatch: {call.target} failed on all {call.sent} attempts ({_name(error)})"
    return errors.as_response(library, errors.AttemptsUsedUp(message))


def _copier(library: Any, response: Any, body: bytes | None) -> Callable[[], Any]:
    """Makes copies of a final error response that ask for neither a pause nor a retry."""
    kept = ("content-type", "content-encoding") if body is not None else ()
    headers = {name: response.headers[name] for name in kept if name in response.headers}
    headers["x-should-retry"] = "false"
    return partial(library.Response, response.status_code, headers=headers, content=body or b"")
