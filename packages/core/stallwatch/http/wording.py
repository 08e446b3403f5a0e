"""What incidents and errors say of a request: its method and host, never its path or headers."""

from __future__ import annotations

from collections import Counter
from math import inf

from stallwatch.http.exchange import Exchange
from stallwatch.http.streaks import Streak
from stallwatch.model.durations import spoken
from stallwatch.model.fields import Explanation
from stallwatch.model.guard import guarded
from stallwatch.tracking.tree import label

UNREAD = 0.5  # a stream that has been left alone for this long is not being read
MAX_NAMED = 3

_LEAK = "close each stream, in a `with` block or with .close(), also when you stop reading early"
_RECOVER = ', or Watchdog(on_stall="recover")'

# A phase -> what goes on, the client's timeout that covers it, and what to try.
_PHASES = {
    "pool": (
        "waiting for a free connection in the pool for {}",
        "pool",
        "raise the client's limit of connections, or run fewer calls at once",
    ),
    "connect": (
        "still connecting after {}",
        "connect",
        "check the address, DNS, proxy and firewall; HttpLimits(connect=) bounds this wait",
    ),
    "tls": (
        "still connecting after {}, in the TLS handshake",
        "connect",
        "check the proxy and the server's TLS; HttpLimits(connect=) bounds this wait",
    ),
    "sending": (
        "connected, but still sending the request after {}",
        "write",
        "check that the server reads uploads; HttpLimits(first_byte=) bounds this wait",
    ),
    "reply": (
        "connected, waiting for a reply for {}",
        "read",
        "{} on the client, or Watchdog(http=HttpLimits(first_byte=120))",
    ),
    "headers": (
        "connected, the headers came but no reply body for {}",
        "read",
        "{} on the client, or Watchdog(http=HttpLimits(first_byte=120))",
    ),
    "body": (
        "stopped mid-body, with no more content for {}",
        "read",
        "{} on the client, or Watchdog(http=HttpLimits(idle=60))",
    ),
    "keep-alives": (
        "connected, keep-alives only for {}",
        "read",
        "Watchdog(http=HttpLimits(first_byte=120, idle=60)), which they can't defeat",
    ),
    "backoff": ("waiting to try again for {}", "read", "check the provider's status"),
}


def _phase(exchange: Exchange) -> str:
    if exchange.phase != "body":
        return exchange.phase
    # One may be the tail of the last piece, or the preamble of the first.
    return "keep-alives" if exchange.keep_alives > 1 else "body" if exchange.pieces else "headers"


def state(exchange: Exchange, now: float) -> str:
    phase = _phase(exchange)
    text = _PHASES[phase][0].format(spoken(now - exchange.quiet_since))
    if phase == "keep-alives" and exchange.pieces:
        return f"{text}, mid-body"
    return text + _pool(exchange, now)[0] if phase == "pool" else text


def wait(exchange: Exchange, others: int, now: float) -> Explanation:
    phase = _phase(exchange)
    _, name, advice = _PHASES[phase]
    timeouts = []
    if (own := exchange.timeouts.get(name)) is not None:
        futile = ", but each keep-alive resets it" if phase == "keep-alives" else ""
        timeouts.append(f"the {name} timeout is {spoken(own)}{futile}")
    if total := exchange.timeouts.get("total"):
        timeouts.append(f"the total timeout is {spoken(total)}")
    advice = advice.format("a shorter timeout" if timeouts else "a timeout")
    step, is_answering = exchange.step, exchange.phase in ("reply", "body")
    if is_answering and step is not None and step.run.host.settings.on_stall.of(step) is None:
        advice += _RECOVER
    if exchange.deadlines is not None and (near := exchange.deadlines.nearest())[0] < inf:
        timeouts.append(f"the {near[1]} deadline is in {spoken(near[0])}")
        if phase != "pool":
            advice = f"check the server; a shorter HttpLimits({near[1]}=) ends this wait sooner"
    if phase == "pool" and _pool(exchange, now)[1]:
        advice = _LEAK
    detail = f"{exchange.target}: {state(exchange, now)}; attempt {exchange.attempt}, and "
    detail += " and ".join(timeouts) or "no timeout is set"
    detail += f" (the longest of {others + 1} requests)" if others else ""
    reason = "http_reply" if is_answering else f"http_{phase}"
    return Explanation(detail, advice, reason, exchange.target.host, "http")


def refusals(streak: Streak, now: float) -> Explanation:
    streak = streak.within or streak
    asked = f", Retry-After {spoken(streak.pause)}" if streak.pause else ""
    how = f"again and again for {spoken(now - streak.since)}" if streak.rounds > 1 else "once"
    attempt = max(streak.attempt, streak.rounds)
    detail = f"{streak.request}: refused {how} ({streak.reason}{asked}); attempt {attempt}"
    advice = "check the provider's status"
    if streak.status == 429:
        advice = "check your quota with the provider, or run fewer calls at once"
    elif streak.owner.run.host.settings.http is None:
        advice += "; Watchdog(http=HttpLimits()) limits the retries"
    return Explanation(detail, advice, "http_refused", streak.host, "http")


def _pool(exchange: Exchange, now: float) -> tuple[str, bool]:
    """Who holds the pool's connections, and whether they have leaked."""
    if exchange.pool_holders is None:
        return "", False
    with guarded("reading the connection pool"):
        holders = exchange.pool_holders()
        leaked = [h for h in holders if h and not h.busy and now - h.quiet_since >= UNREAD]
        held = f"{len(holders)} connection{'s' * (len(holders) != 1)}"
        if leaked:
            names = Counter(label(h.step.name, h.step.agent) for h in leaked if h.step)
            where = ", ".join(name for name, _ in names.most_common(MAX_NAMED))
            streams = "a leaked stream" if len(leaked) == 1 else f"{len(leaked)} leaked streams"
            opened = f"opened in {where} and " if where else ""
            return f": its {held} ran out through {streams}, {opened}never read or closed", True
        if None in holders:
            outside = "requests from outside watched steps, which may be leaked streams"
            return f": its {held} ran out through {outside}", True
        return f": its {held} ran out through requests in flight", False
    return "", False
