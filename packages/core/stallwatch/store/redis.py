"""The store for many machines: one Redis or Valkey server. The work is done in `script.lua`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from stallwatch.store import base
from stallwatch.store.base import Batch, Delta, Group, Lease, Progress, Receipt, StoreError

PREFIX = f"stallwatch:{base.FORMAT}:"
PATIENCE = 3.0
READ_AT_ONCE = 100  # processes in one call, since Redis serves nobody else meanwhile

_SCRIPT = files(__package__).joinpath("script.lua").read_text()


class RedisStore:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            database = parts.path.strip("/") or "0"
            if parts.scheme != "unix" and not (parts.hostname and database.isdigit()):
                raise ValueError
            if "@" in parts.query + parts.fragment:
                raise ValueError
            self._client = redis.Redis.from_url(
                url,
                socket_timeout=PATIENCE,
                socket_connect_timeout=PATIENCE,
                retry=Retry(NoBackoff(), 0),
            )
            pool = self._client.connection_pool
            pool.connection_kwargs["decode_responses"] = False
            pool.connection_class(**pool.connection_kwargs)  # checks the options; connects later
        except (ValueError, TypeError, redis.RedisError):
            # Their own messages quote pieces of the URL, which may be pieces of the password.
            raise ValueError(
                "expected redis://[user:password@]host[:port][/number][?option=value], with only "
                "redis-py's options, and with / ? # @ in a password percent-encoded"
            ) from None
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._url = url
        self._script = self._client.register_script(_SCRIPT)

    def write(self, batch: Batch) -> Receipt:
        changes = {k: (group, body and body.decode()) for k, (body, group) in batch.changes.items()}
        accepted, news, mail = self._run(
            "write",
            {
                **vars(batch),
                "card": batch.card.decode(),
                "changes": changes,
                "base": batch.base,
                "versions": base.VERSIONS,
                "keep_group": base.KEEP,
                "keep_mail": base.KEEP_MAIL,
            },
        )
        return Receipt(bool(accepted), [_text(group) for group in news], mail)

    def leases(self, only: Collection[str] | None = None) -> dict[str, Lease]:
        rows = self._run("leases", None if only is None else list(only))
        return {_text(p): Lease(float(age), version, card) for p, age, version, card in rows}

    def read(self, since: Mapping[str, int]) -> dict[str, Delta]:
        wanted, deltas = list(since.items()), {}
        for start in range(0, len(wanted), READ_AT_ONCE):
            some = dict(wanted[start : start + READ_AT_ONCE])
            for process, version, whole, flat in self._run("read", some):
                records = dict(zip(map(_text, flat[::2]), flat[1::2], strict=True))
                deltas[_text(process)] = Delta(version, bool(whole), records)
        return deltas

    def groups(self, ids: Collection[str]) -> dict[str, Group]:
        return {
            id: Group(
                Progress(*map(float, progress)) if progress else None,
                [(_text(p), _text(key), body) for p, key, body in rows],
            )
            for id, (progress, rows) in zip(ids, self._run("groups", list(ids)), strict=True)
        }

    def post(self, box: str, body: bytes) -> None:
        limits = {"limit": base.MAX_MAIL, "keep": base.KEEP_MAIL}
        self._run("post", {"box": box, "body": body.decode(), **limits})

    def collect(self, box: str) -> list[bytes]:
        return list(self._run("collect", box))

    def claim(self, keys: Collection[str], owner: str) -> set[str]:
        owned = self._run("claim", {"keys": list(keys), "owner": owner, "keep": base.KEEP})
        return set(map(_text, owned))

    def history(self, names: Collection[str] | None = None) -> dict[str, bytes]:
        flat = self._run("history", None if names is None else list(names))
        return dict(zip(map(_text, flat[::2]), flat[1::2], strict=True))

    def set_history(self, bodies: Mapping[str, bytes | None], keep: int) -> None:
        texts = {name: body and body.decode() for name, body in bodies.items()}
        self._run("set_history", {"bodies": texts, "keep": keep})

    def again(self) -> RedisStore:
        return RedisStore(self._url)

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _run(self, operation: str, argument: object) -> Any:
        try:
            return self._script(args=[PREFIX, operation, msgspec.json.encode(argument)])
        except (redis.RedisError, OSError) as error:
            cause = str(error)
            if password := self._client.connection_pool.connection_kwargs.get("password"):
                cause = cause.replace(password, "***")
            raise StoreError(f"the store {self.name} can't be used: {cause}") from None


def _text(value: bytes) -> str:
    return value.decode(errors="replace")
