"""Settings, from `Watchdog` arguments and `STALLWATCH_<NAME>` variables. Arguments win.

`stallwatch run` loads this before the program starts, so what few settings need is imported late.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stallwatch.model.caps import Caps
from stallwatch.model.durations import seconds
from stallwatch.model.errors import SettingError
from stallwatch.model.http_limits import HttpLimits
from stallwatch.model.policy import Policies, key_of

if TYPE_CHECKING:
    from pathlib import Path

STALL_AFTER = 300.0
MODEL_PATIENCE = 600.0  # the SDKs' own timeout: reasoning models can be quiet that long
MAX_METADATA_KEYS = 16
AUTO = "auto"
SHORTEST_LEARNED = 20.0  # no learned limit is below this, however quick its step has always been
PREFIX = "STALLWATCH_"

# For a setting that has neither an argument nor a variable. `stallwatch run` puts its store here.
fallbacks: dict[str, Callable[[], str]] = {}
# Variables to read in place of the process's own, when one of those is bad.
environment: ContextVar[Mapping[str, str] | None] = ContextVar("environment", default=None)


@dataclass(frozen=True)
class Settings:
    """Checked settings. Those that may hold a secret stay out of the repr."""

    stall_after: float = STALL_AFTER
    silent_after: float = STALL_AFTER
    learns: bool = False  # `silent_after="auto"`; the limit above is then the ceiling
    model_patience: float | None = MODEL_PATIENCE  # None once the user has set a limit
    human_limit: float | None = None
    budgets: Mapping[str, float] = field(default_factory=dict)
    caps: Caps | None = None
    may_repeat: tuple[str, ...] = ()
    on_stall: Policies = field(default_factory=Policies)
    http: HttpLimits | None = None
    notify: tuple[str, ...] = field(default=(), repr=False)
    notifly_url: str | None = field(default=None, repr=False)
    notifly_token: str | None = field(default=None, repr=False)
    ping_url: str | None = field(default=None, repr=False)
    ping_when_idle: bool = False
    incident_log: Path | None = None
    store: str | None = field(default=None, repr=False)
    run_id: str | None = None
    metadata_keys: tuple[str, ...] = ()
    chosen: frozenset[str] = frozenset()  # the names of those that aren't left at their default
    given: frozenset[str] = frozenset()  # those of them that came as arguments

    @property
    def shortest_limit(self) -> float:
        silent_after = SHORTEST_LEARNED if self.learns else self.silent_after
        return min(self.stall_after, silent_after, *self.budgets.values())

    @classmethod
    def load(cls, **given: object) -> Settings:
        _warn_of_strays()
        variables = os.environ if (instead := environment.get()) is None else instead
        values: dict[str, Any] = {}
        for name, parse in PARSERS.items():
            value, label = given.get(name), name
            if value is None:
                value, label = variables.get(variable(name), ""), f"{name} ({variable(name)})"
                if not value.strip() and name in fallbacks:
                    value = fallbacks[name]()
                value = unquoted(value)  # an env file of Docker's keeps the quotes
                if not value:
                    continue
            try:
                if isinstance(value, str) and (value := value.strip()) != unquoted(value):
                    raise ValueError("the value has quotes around it; leave them out")
                is_off = isinstance(value, str) and value.lower() == "none"
                if not is_off or getattr(cls, name, None):  # a limit with a default is never off
                    values[name] = parse(value)
            except (TypeError, ValueError, OSError, RuntimeError) as error:
                raise SettingError(f"{label}: {error}") from None
        _check_notifly(values.get("notifly_url"), values.get("notifly_token"))
        if values.get("silent_after") == AUTO:
            values["learns"] = bool(values.pop("silent_after"))
        if "stall_after" in values or "silent_after" in values:
            values["model_patience"] = None
        chosen = frozenset(values)
        values.setdefault("silent_after", values.get("stall_after", STALL_AFTER))
        arguments = frozenset(name for name in chosen if given.get(name) is not None)
        return cls(**values, chosen=chosen, given=arguments)


def variable(name: str) -> str:
    """The environment variable of a setting."""
    return name.upper() if name.startswith("notifly_") else PREFIX + name.upper()


def variables(environment: Mapping[str, str] | None = None) -> dict[str, str]:
    """Those of the settings' variables that are set: in this environment, or else now."""
    read = (os.environ if environment is None else environment).get
    return {name: value for name in map(variable, PARSERS) if (value := read(name, "").strip())}


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def _decoded(value: object, example: str) -> object:
    """Text that opens as the example does is JSON."""
    if not isinstance(value, str) or not value.startswith(example[0]):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"expected JSON, with double quotes as in {example}; "
            f"it can't be read from character {error.pos + 1} on"
        ) from None


def _table(value: object, example: str = '{"name": "5m"}') -> Mapping[str, Any]:
    table = _decoded(value, example)
    if not isinstance(table, Mapping):
        raise TypeError(f"expected a table with names as keys, in JSON such as {example}")
    for key in table:
        if not isinstance(key, str):
            name = getattr(key, "name", None) or getattr(key, "__name__", "name")
            raise TypeError(f'expected names as keys, such as "{name}", got {type(key).__name__}')
    return {key.strip(): entry for key, entry in table.items()}


def _silent_after(value: object) -> object:
    if isinstance(value, str) and value.lower() == AUTO:
        return AUTO
    try:
        return seconds(value)
    except ValueError:
        raise ValueError(
            f"expected 'auto' or a positive duration such as '90s', got {value!r}"
        ) from None


def _budgets(value: object) -> dict[str, float]:
    budgets = {}
    for name, length in _table(value).items():
        key = key_of(name)
        try:
            budgets[key] = seconds(length)
        except ValueError as error:
            raise ValueError(f"{name!r}: {error}") from None
    return budgets


def _caps(value: object) -> Caps | None:
    return Caps.parse(_table(value, '{"time": "30m", "model_calls": 200}'))


def _on_stall(value: object) -> Policies:
    is_table = "{" in value if isinstance(value, str) else isinstance(value, Mapping)
    return Policies.parse(_table(value, '{"search": "retry"}') if is_table else value)


def _http(value: object) -> HttpLimits:
    if isinstance(value, HttpLimits):
        return value
    return HttpLimits(**_table(value, '{"first_byte": "60s"}'))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, got {type(value).__name__}")
    return value


def _web_address(value: object) -> str:
    from urllib.parse import urlsplit

    if not (url := _text(value)):
        return url  # an argument that turns the variable off
    with suppress(ValueError):  # its message may quote a secret
        parts = urlsplit(url)
        is_one_word = url.isprintable() and " " not in url
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_one_word:
            return url
    raise ValueError("expected a URL that starts with https:// or http://")


def _token(value: object) -> str:
    if not re.fullmatch(r"[!-~]*", token := _text(value)):
        raise ValueError("expected ASCII with no spaces")
    return token


def _check_notifly(url: str | None, token: str | None) -> None:
    if token and not url:
        raise SettingError("notifly_url (NOTIFLY_URL): needed, since a token is set")
    if url and not token and not re.search(r"[?&]token=[^&]", url):
        raise SettingError("notifly_token (NOTIFLY_TOKEN): needed, since a URL is set")


def _texts(value: object, example: str) -> list[str]:
    """One text, a list, or a list in JSON. A flag that is repeated gives a list of any of those."""
    given = _decoded(value, example)
    if isinstance(given, list | tuple | set | frozenset):
        return [text for each in given for text in _texts(each, example)]
    return [_text(given).strip()]


def _urls(value: object) -> tuple[str, ...]:
    return tuple(_texts(value, '["ntfy://one", "ntfy://two"]'))


def _names(value: object, example: str = '["job_status", "wait"]') -> tuple[str, ...]:
    names = (name.strip() for text in _texts(value, example) for name in text.split(","))
    return tuple(filter(None, dict.fromkeys(names)))


def _metadata_keys(value: object) -> tuple[str, ...]:
    keys = _names(value, '["user_id", "ticket"]')
    if len(keys) > MAX_METADATA_KEYS:
        raise ValueError(f"expected at most {MAX_METADATA_KEYS} keys, got {len(keys)}")
    return keys


def _switch(value: object) -> bool:
    from click import BOOL, BadParameter

    try:
        return bool(BOOL(str(value)))
    except BadParameter:
        raise ValueError(f"expected true or false, got {value!r}") from None


def writable_file(value: Any) -> Path:
    from pathlib import Path

    if isinstance(value, str) and (not value or "://" in value):
        raise ValueError("expected the path of a file on this machine")
    # Absolute, since the program may change directory later.
    path = Path(os.path.expandvars(value)).expanduser().absolute()
    if path.is_dir():
        raise ValueError(f"{path} is a folder, not a file")
    existing = next(place for place in (path, *path.parents) if place.exists())
    if (existing != path and not existing.is_dir()) or not os.access(existing, os.W_OK):
        raise ValueError(f"{path} can't be written")
    return path


PARSERS: dict[str, Callable[[Any], object]] = {
    "stall_after": seconds,
    "silent_after": _silent_after,
    "human_limit": seconds,
    "budgets": _budgets,
    "caps": _caps,
    "may_repeat": _names,
    "on_stall": _on_stall,
    "http": _http,
    "notify": _urls,
    "notifly_url": _web_address,
    "notifly_token": _token,
    "ping_url": _web_address,
    "ping_when_idle": _switch,
    "incident_log": writable_file,
    "store": _text,
    "run_id": _text,
    "metadata_keys": _metadata_keys,
}


def _warn_of_strays() -> None:
    known = [*map(variable, PARSERS), f"{PREFIX}AUTO", f"{PREFIX}LAUNCH"]
    for name in os.environ:
        if name.upper().startswith(PREFIX) and name not in known:
            from difflib import get_close_matches

            from stallwatch.model.guard import warn_once

            short = {each.removeprefix(PREFIX): each for each in known}
            [best] = get_close_matches(name.upper().removeprefix(PREFIX), short, n=1, cutoff=0)
            warn_once(f"{name} is not a setting and has no effect; the nearest is {short[best]}")
