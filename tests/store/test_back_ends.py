"""One contract, on both back ends."""

import itertools
import stat
import time
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch import Watchdog
from stallwatch.model.errors import SettingError
from stallwatch.store import base
from stallwatch.store.base import Batch, Change, StoreError
from stallwatch.store.urls import open_store
from support import until
from support.stores import RedisServer

_names = (f"p{n}" for n in itertools.count())
changes = st.dictionaries(
    st.sampled_from("abcd"), st.none() | st.text('x"\\é', min_size=1).map(str.encode), min_size=1
)


def write(store, process, version, records=(), *, group=None, **options):
    changed = {key: Change(body, group) for key, body in dict(records).items()}
    return store.write(Batch(process, b"card", version, changes=changed, **options))


@settings(max_examples=40)
@given(st.lists(st.tuples(changes, st.sampled_from([False] * 5 + [True]), st.booleans())))
def test_a_reader_that_follows_deltas_has_the_writers_table(store, monkeypatch, rounds):
    monkeypatch.setattr(base, "VERSIONS", 3)
    process, table, copy, seen = next(_names), {}, {}, 0
    for version, (changed, whole, read) in enumerate(rounds, 1):
        table = {key: body for key, body in {**table, **changed}.items() if body}
        whole = whole or version == 1
        assert write(store, process, version, table if whole else changed, whole=whole).accepted
        if read:
            delta = store.read({process: seen})[process]
            merged = delta.records if delta.whole else {**copy, **delta.records}
            copy, seen = {key: body for key, body in merged.items() if body}, delta.version
            assert (copy, seen) == (table, version)


def test_a_reader_gets_only_what_has_changed(store):
    write(store, "p", 1, {"a": b"1", "b": b"2", "c": b"3"}, whole=True)
    write(store, "p", 2, {"a": b"4", "b": None})
    assert store.read({"p": 1, "nobody": 0}) == {"p": (2, False, {"a": b"4", "b": None})}


def test_changes_to_a_table_that_the_store_lacks_are_refused(store, place):
    write(store, "p", 1, {"a": b"1"}, whole=True)
    assert not write(store, "p", 3, {"b": b"2"}).accepted
    place.restart()
    assert not write(store, "p", 1).accepted
    assert store.leases() == {}


def test_a_lease_ages_is_renewed_and_expires(store):
    write(store, "p", 1, whole=True)
    write(store, "brief", 1, whole=True, keep=1)
    until(lambda: list(store.leases()) == ["p"])
    old = store.leases(["p"])["p"]
    write(store, "p", 1)
    assert store.leases()["p"].age < old.age > 0.9
    assert old[1:] == (1, b"card")


def test_the_processes_of_a_group_get_news_of_each_other(store):
    assert write(store, "p", 1, {"r": b"1"}, group="g", whole=True).news == []
    assert write(store, "q", 1, {"r": b"2"}, group="g", whole=True).news == ["g"]
    assert [write(store, "p", 1).news for _ in range(2)] == [["g"], []]
    write(store, "q", 2, {"r": None}, group="g", progress={"g": 100.0})
    assert write(store, "p", 1).news == ["g"]
    groups = store.groups(["g", "other"])
    assert (groups["g"].records, groups["other"]) == ([("p", "r", b"1")], (None, []))
    assert 100 <= groups["g"].progress.age < 150


def test_mail_is_delivered_once_and_a_full_box_drops_the_oldest(store, monkeypatch):
    monkeypatch.setattr(base, "MAX_MAIL", 2)
    for body in (b"1", b"2", b"3"):
        store.post("p", body)
    assert write(store, "p", 1, whole=True).mail == [b"2", b"3"]
    assert store.collect("p") == []


def test_a_claim_has_one_owner(store):
    assert store.claim(["a"], "p") == {"a"}
    assert store.claim(["a", "b"], "q") == {"b"}
    assert store.claim(["a", "b"], "p") == {"a"}


@pytest.fixture
def server(tmp_path):
    made = RedisServer(tmp_path)
    yield made
    made.stop()


def test_every_redis_key_expires_and_overwritten_keys_heal(server):
    with closing(open_store(server.url)) as store, server.client() as client:
        for _ in range(2):
            for process in "pq":
                write(store, process, 1, {"r": b"1"}, group="g", whole=True)
            write(store, "p", 2, {"r": b"2"}, group="g", progress={"g": 0.0})
            store.post("box", b"hello")
            store.claim(["c"], "p")
            assert store.read({"p": 1}) == {"p": (2, False, {"r": b"2"})}
            keys = [key for key in client.scan_iter() if client.type(key) != b"string"]
            assert all(0 < client.ttl(key) <= base.KEEP for key in client.scan_iter())
            for key in keys:
                client.set(key, "junk")
            assert store.leases() == {}


def test_a_full_redis_counts_as_down(server):
    with closing(open_store(server.url)) as store, server.client() as client:
        write(store, "p", 1, whole=True)
        client.config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="memory"):
            write(store, "p", 1)


def test_a_password_is_used_and_never_shown(tmp_path):
    server = RedisServer(tmp_path, "--requirepass", "s3/cret")
    try:
        with closing(open_store(f" Valkey://:s3%2Fcret@127.0.0.1:{server.port}/2/ ")) as store:
            assert (store.leases(), "cret" in store.name) == ({}, False)
        with pytest.raises(StoreError, match="password") as caught:
            open_store(f"redis://:wr0ng@127.0.0.1:{server.port}").leases()
        assert "wr0ng" not in str(caught.value)
    finally:
        server.stop()


@pytest.mark.parametrize(
    "url",
    [
        "postgres://me:hunter2@127.0.0.1/runs",
        "redis://me:hunter2/x@127.0.0.1",
        "redis://me:hunter2#x@127.0.0.1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@127.0.0.1/runs",
        "redis://:hunter2@127.0.0.1?colour=red",
        "redis://",
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite:///.",
        "runs.db",
    ],
)
def test_a_bad_url_fails_at_construction_without_its_password(url):
    with pytest.raises(SettingError, match=r"^store: ") as caught:
        Watchdog(store=url)
    assert "hunter2" not in str(caught.value)


def test_sqlite_paths_are_absolute_unless_they_start_with_a_dot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in (f"sqlite://{tmp_path}/a.db", f"SQLite:///{tmp_path}/a.db", "sqlite:///./a.db"):
        assert open_store(url).name == str(tmp_path / "a.db")


def test_local_is_made_on_first_use_and_only_its_owner_can_read_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with closing(open_store("Local")) as store:
        assert list(tmp_path.iterdir()) == []
        write(store, "p", 1, whole=True)
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    files = dict.fromkeys(("store.db", "store.db-wal", "store.db-shm"), 0o600)
    assert modes == {"stallwatch": 0o700, **files}


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine " * 100)
    with pytest.raises(StoreError, match="not a database"):
        open_store(f"sqlite://{notes}").leases()
    assert notes.read_text() == "mine " * 100


def test_sqlite_deletes_what_has_expired(tmp_path, monkeypatch):
    with closing(open_store(f"sqlite://{tmp_path}/a.db")) as store:
        write(store, "p", 1, {"r": b"1"}, group="g", whole=True, progress={"g": 0.0})
        store.claim(["c"], "p")
        later = time.time() + base.KEEP + 1
        monkeypatch.setattr(time, "time", lambda: later)
        with closing(store.again()) as next_process:
            write(next_process, "q", 1, whole=True)
        assert store.groups(["g"]) == {"g": (None, [])}
        assert store.claim(["c"], "q") == {"c"}


def test_history_is_replaced_deleted_and_read_by_name(store):
    store.set_history({"a": b"1", "b": b"2", "c'\"": b"3"}, 60)
    store.set_history({"a": b"4", "b": None}, 60)
    assert store.history() == {"a": b"4", "c'\"": b"3"}
    assert store.history(["a", "b"]) == {"a": b"4"}
