"""The store for one machine: a SQLite file that all its processes open.

Every write is a single statement. SQLite then takes and frees its write lock inside one C call,
so a process whose GIL is held can't keep the others out.
"""

from __future__ import annotations

import json
import os
import sqlite3
import time
import weakref
from collections.abc import Collection, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from stallwatch.cpython.threads import RLock, sleep
from stallwatch.store import base
from stallwatch.store.base import Batch, Delta, Group, Lease, Progress, Receipt, StoreError

BUSY_FOR = 0.05  # at one try, which is also the longest that a fork has to wait
PATIENCE = 2.0
SWEEP_EVERY = 20.0

_SCHEMA = files(__package__).joinpath("schema.sql").read_text()
_IN = "IN (SELECT value FROM json_each(?))"
_SOUND = "typeof(seen) = 'real' AND typeof(l.version) = 'integer' AND typeof(floor) = 'integer'"

# SQLite's locks and mutexes don't survive a fork, so none is in use, or open, during one.
_lock = RLock()
_stores: weakref.WeakSet[SqliteStore] = weakref.WeakSet()


def _before_fork() -> None:
    _lock.acquire()
    for store in _stores:
        store.close()


def _in_child() -> None:
    global _lock
    _lock = RLock()


if hasattr(os, "fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_in_child
    )


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._swept = -SWEEP_EVERY
        with _lock:
            _stores.add(self)

    def write(self, batch: Batch) -> Receipt:
        process, now = batch.process, time.time()
        if time.monotonic() > self._swept + SWEEP_EVERY:
            self._sweep(now)
        changes = {k: (group, body and body.decode()) for k, (body, group) in batch.changes.items()}
        floor = batch.version if batch.whole else batch.version - base.VERSIONS
        self._run(
            """INSERT INTO sw1_write SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?
            WHERE ? OR EXISTS (SELECT 1 FROM sw1_leases WHERE process = ? AND version = ?)""",
            *(process, now, now + batch.keep, batch.version, floor, batch.whole),
            *(batch.card.decode(), json.dumps(changes), json.dumps(batch.progress)),
            *(batch.whole, process, batch.base),
        )
        if not self._run("SELECT 1 FROM sw1_leases WHERE process = ? AND seen = ?", process, now):
            return Receipt(False, [], [])
        news = self._take("sw1_news", "process", process, "grp")
        return Receipt(True, [_text(group) for group in news], self.collect(process))

    def leases(self, only: Collection[str] | None = None) -> dict[str, Lease]:
        query = f"SELECT process, seen, version, card FROM sw1_leases l WHERE {_SOUND}"
        query += " AND expires > ?"
        if only is None:
            rows = self._run(query, time.time())
        else:
            rows = self._run(f"{query} AND process {_IN}", time.time(), json.dumps(list(only)))
        now = time.time()
        return {_text(p): Lease(now - seen, v, _bytes(card)) for p, seen, v, card in rows}

    def read(self, since: Mapping[str, int]) -> dict[str, Delta]:
        rows = self._run(
            f"""SELECT s.key, l.version, s.value NOT BETWEEN max(floor, 1) AND l.version,
                r.key, body
            FROM json_each(?) s CROSS JOIN sw1_leases l ON l.process = s.key AND {_SOUND}
            LEFT JOIN sw1_records r ON r.process = l.process AND r.version >
                CASE WHEN s.value BETWEEN max(floor, 1) AND l.version THEN s.value ELSE 0 END""",
            json.dumps(since),
        )
        deltas: dict[str, Delta] = {}
        for process, version, whole, key, body in rows:
            delta = deltas.setdefault(_text(process), Delta(version, bool(whole), {}))
            if key is not None and not (whole and body is None):
                delta.records[_text(key)] = None if body is None else _bytes(body)
        return deltas

    def groups(self, ids: Collection[str]) -> dict[str, Group]:
        wanted = json.dumps(list(ids))
        rows = self._run(
            f"SELECT grp, process, key, body FROM sw1_records WHERE grp {_IN} AND body NOT NULL",
            wanted,
        )
        stamps = self._run(
            f"SELECT grp, at FROM sw1_progress WHERE grp {_IN} AND typeof(at) = 'real'", wanted
        )
        ages = {_text(group): Progress(at, time.time() - at) for group, at in stamps}
        groups = {id: Group(ages.get(id), []) for id in ids}
        for group, process, key, body in rows:
            groups[_text(group)].records.append((_text(process), _text(key), _bytes(body)))
        return groups

    def post(self, box: str, body: bytes) -> None:
        expires = time.time() + base.KEEP_MAIL
        self._run("INSERT INTO sw1_mail VALUES (NULL, ?, ?, ?)", box, expires, body.decode())
        self._run(
            """DELETE FROM sw1_mail WHERE id IN
            (SELECT id FROM sw1_mail WHERE box = ? ORDER BY id DESC LIMIT -1 OFFSET ?)""",
            *(box, base.MAX_MAIL),
        )

    def collect(self, box: str) -> list[bytes]:
        fresh = f"CASE WHEN expires > {time.time()} THEN body END"
        return [_bytes(body) for body in self._take("sw1_mail", "box", box, fresh) if body]

    def claim(self, keys: Collection[str], owner: str) -> set[str]:
        wanted, now = json.dumps(list(keys)), time.time()
        self._run(
            """INSERT INTO sw1_claims SELECT value, ?, ? FROM json_each(?) WHERE true
            ON CONFLICT (key) DO UPDATE SET owner = excluded.owner, expires = excluded.expires
            WHERE expires < ?""",
            *(owner, now + base.KEEP, wanted, now),
        )
        rows = self._run(f"SELECT key FROM sw1_claims WHERE key {_IN} AND owner = ?", wanted, owner)
        return {_text(key) for (key,) in rows}

    def history(self, names: Collection[str] | None = None) -> dict[str, bytes]:
        query = "SELECT name, body FROM sw1_history"
        rows = (
            self._run(query)
            if names is None
            else self._run(f"{query} WHERE name {_IN}", json.dumps(list(names)))
        )
        return {_text(name): _bytes(body) for name, body in rows}

    def set_history(self, bodies: Mapping[str, bytes | None], keep: int) -> None:
        texts = json.dumps({name: body and body.decode() for name, body in bodies.items()})
        self._run("REPLACE INTO sw1_history SELECT key, value FROM json_each(?)", texts)
        if None in bodies.values():
            self._run("DELETE FROM sw1_history WHERE body IS NULL")

    def again(self) -> SqliteStore:
        return SqliteStore(self._path)

    def close(self) -> None:
        with _lock:
            db, self._db = self._db, None
            if db is not None:
                db.close()

    def _take(self, table: str, column: str, owner: str, what: str) -> list[Any]:
        rows = self._run(f"SELECT id, {what} FROM {table} WHERE {column} = ? ORDER BY id", owner)
        if rows:
            self._run(f"DELETE FROM {table} WHERE {column} = ? AND id <= ?", owner, rows[-1][0])
        return [value for _, value in rows]

    def _sweep(self, now: float) -> None:
        for table in ("sw1_leases", "sw1_mail", "sw1_claims"):
            self._run(f"DELETE FROM {table} WHERE expires < ? OR typeof(expires) != 'real'", now)
        self._run(
            """DELETE FROM sw1_progress WHERE typeof(at) != 'real' OR NOT EXISTS
            (SELECT 1 FROM sw1_records r WHERE r.grp = sw1_progress.grp AND body NOT NULL)"""
        )
        self._swept = time.monotonic()

    def _run(self, query: str, *values: object) -> list[Any]:
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                with _lock:
                    return self._connection().execute(query, values).fetchall()
            except (sqlite3.Error, OSError) as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    self.close()
                    spoilt = code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
                    cause = f"{error}; delete it to start afresh" if spoilt else error
                    raise StoreError(f"the store {self.name} can't be used: {cause}") from None
            sleep(0.01)

    def _connection(self) -> sqlite3.Connection:
        path = self._path
        if self._db is not None and path.exists() and path.stat().st_ino == self._inode:
            return self._db
        self.close()  # if the file was deleted, all processes meet again in a new one
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)  # SQLite gives its side files the same mode
        self._inode = path.stat().st_ino
        db = sqlite3.connect(path, timeout=BUSY_FOR, isolation_level=None, check_same_thread=False)
        try:
            db.text_factory = bytes  # so that damaged text spoils one record and not a query
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'sw1_history'").fetchall():
                db.executescript(_SCHEMA)
        except sqlite3.Error:
            db.close()
            raise
        self._db = db
        return db


def _bytes(value: object) -> bytes:
    return value if isinstance(value, bytes) else b""


def _text(value: object) -> str:
    return _bytes(value).decode(errors="replace")
