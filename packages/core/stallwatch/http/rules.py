"""Which limits hold for a request, and whether it may be sent again."""

from __future__ import annotations

import copy
import random
import weakref

from stallwatch.engine.engine import Engine
from stallwatch.http.breaker import Breakers
from stallwatch.http.target import Target
from stallwatch.model.http_limits import HttpLimits

FIRST_BACKOFF, MAX_BACKOFF = 0.5, 8.0
MAX_PAUSE = 120.0  # a longer Retry-After ends the call, as it does in the openai SDK

_jitter = random.SystemRandom()  # leaves a seeded program's own sequence alone


class Rules:
    """The limits of one watchdog or protected client, with the breakers that its calls share."""

    def __init__(self, limits: HttpLimits) -> None:
        self._limits, self._explicit = limits, False
        self.engine: Engine | None = None  # reports on the breakers, in place of a step's own
        self._for_others = limits.without_defaults()
        self.breakers = Breakers(limits.breaker_failures or 0, limits.breaker_cooldown)

    def for_one_client(self, engine: Engine | None) -> Rules:
        """The same breakers, and the defaults for all requests, since the user chose the client."""
        rules = copy.copy(self)
        rules._explicit, rules._for_others, rules.engine = True, self._limits, engine
        return rules

    def limits_for(self, target: Target) -> HttpLimits | None:
        if target.subscribes and not self._explicit:
            return None  # a feed of events, such as an MCP server's, is meant to be quiet
        return self._limits if target.model else self._for_others

    def may_resend(self, target: Target) -> bool:
        return target.is_safe_to_repeat(trust_path=self._explicit)


_by_engine: weakref.WeakKeyDictionary[Engine, Rules] = weakref.WeakKeyDictionary()


def rules_of(engine: Engine) -> Rules | None:
    if (limits := engine.settings.http) is None:
        return None
    return _by_engine.get(engine) or _by_engine.setdefault(engine, Rules(limits))


def backoff(failures: int, asked: float) -> float:
    """The pause before the next attempt. It is never shorter than the server asked for."""
    if asked:
        return asked + _jitter.uniform(0, min(asked / 10, 1))
    ceiling = min(FIRST_BACKOFF * 2 ** min(failures - 1, 16), MAX_BACKOFF)
    return _jitter.uniform(ceiling / 2, ceiling)
