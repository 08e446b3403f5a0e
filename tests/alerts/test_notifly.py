import gc
import logging
import socket
from contextlib import ExitStack

import httpx
import pytest

from stallwatch import SettingError, Watchdog
from stallwatch.alerts import endpoint
from stallwatch.engine.workers import supervisor
from support import PATIENCE, run_program, until
from support.alert_server import HANG, stall

TOKEN = "Asecret.token"


@pytest.fixture
def pushing(watch, server):
    return lambda **more: watch(**{"notifly_url": server.url, "notifly_token": TOKEN, **more})


def test_a_stall_is_pushed_with_its_diagnosis_and_then_a_quiet_recovery(pushing, server):
    with pushing(stall_after=0.5).run("review") as run:
        with run.step("search", agent="researcher"):
            pass
        with run.step("write"):
            server.wait_for(1)
    server.wait_for(2)
    alert, recovery = server.pushes
    assert (alert["priority"], recovery["priority"]) == (9, 2)
    assert alert["title"].startswith('Stalled: "review"')
    assert "1 step done; the last was researcher:search" in alert["message"]
    assert "Queue: 0" in alert["message"]
    assert server.requests[0].headers["Authorization"] == f"Bearer {TOKEN}"


def test_500_frozen_runs_fold_and_each_reaches_the_log(simulate, server, tmp_path):
    log = tmp_path / "log.jsonl"
    watchdog = simulate(notifly_url=server.url, notifly_token=TOKEN, incident_log=log)
    with ExitStack() as stack:
        for number in range(500):
            stack.callback(watchdog.run(f"order-{number}").open().close)
        watchdog.advance(301, tick=301)
        assert len(watchdog.opened) == 500
    watchdog.advance(1)
    assert len(watchdog.resolved) == 500
    assert len(server.pushes) <= 4
    assert [push["priority"] for push in server.pushes if push["priority"] != 5] == [9, 2]
    assert all("500 runs" in push["title"] for push in server.pushes[-2:])
    assert len(log.read_text().splitlines()) == 1000


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        (" {}/ ", "/message"),
        ("{}/message/", "/message"),
        ("{}/gotify", "/gotify/message"),
        ("{}/message?token=old", "/message"),
    ],
)
def test_the_url_works_as_people_type_it(pushing, server, typed, path):
    pushing(notifly_url=typed.format(server.url.upper())).engine.publish(stall())
    server.wait_for(1)
    assert server.requests[0].path == path


def test_behind_a_password_the_token_goes_in_the_query(pushing, server):
    pushing(notifly_url=f"http://me:pass@{server.address}").engine.publish(stall())
    server.wait_for(1)
    assert server.requests[0].path == f"/message?token={TOKEN}"
    assert server.requests[0].headers["Authorization"].startswith("Basic")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"notifly_url": "http://127.0.0.1/secret"}, "notifly_token"),
        ({"notifly_token": "secret"}, "notifly_url"),
        ({"notifly_url": "127.0.0.1/secret", "notifly_token": "t"}, "notifly_url"),
        ({"notifly_url": "http://127.0.0.1", "notifly_token": "secret\nx"}, "notifly_token"),
        ({"ping_url": "http://127.0.0.1:secret"}, "ping_url"),
    ],
)
def test_a_bad_setting_names_itself_and_not_its_secret(settings, name):
    with pytest.raises(SettingError, match=name) as caught:
        Watchdog(**settings)
    assert "secret" not in f"{caught.value} {caught.value.__context__}"


@pytest.mark.parametrize(
    ("script", "attempts", "warning"),
    [
        ([503, 429], 3, None),
        ([500] * 9, 4, "answered 500"),
        ([401], 1, "check the token"),
        ([301], 1, "redirects"),
        ([HANG] * 9, 4, "no answer"),
    ],
)
def test_retries_are_bounded_and_no_secret_is_logged(
    pushing, server, caplog, monkeypatch, script, attempts, warning
):
    if HANG in script:
        monkeypatch.setattr(endpoint, "TIMEOUT", 0.2)
    caplog.set_level(1)
    server.script += script
    watchdog = pushing(notifly_url=f"http://me:secret@{server.address}/secret")
    watchdog.engine.publish(stall())
    assert watchdog.flush(PATIENCE)
    server.wait_for(attempts)
    assert len(server.requests) == attempts
    assert warning in caplog.text if warning else "did not reach" not in caplog.text
    assert "secret" not in caplog.text


def test_the_programs_own_requests_are_still_logged(pushing, server, caplog):
    caplog.set_level(logging.INFO)
    pushing().engine.publish(stall())
    server.wait_for(1)
    httpx.get(f"{server.url}/mine")
    assert "/mine" in caplog.text


def test_a_dead_server_is_reported(pushing, caplog):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        watchdog = pushing(notifly_url=f"http://127.0.0.1:{unheard.getsockname()[1]}")
        watchdog.engine.publish(stall())
        assert watchdog.flush(PATIENCE)
    assert "can't connect" in caplog.text


def test_a_hung_server_holds_up_no_other_channel_and_no_flush(pushing, server):
    server.script.append(HANG)
    watchdog = pushing()
    watchdog.engine.publish(stall())
    server.wait_for(1)
    until(lambda: watchdog.events)
    assert not watchdog.flush(0.2)
    server.closing.set()


def test_a_watchdog_that_is_dropped_takes_its_threads_with_it(server):
    before = set(supervisor.workers)

    def ours():
        return {each.name for each in set(supervisor.workers) - before} - {"watchdog"}

    with Watchdog(notifly_url=server.url, notifly_token=TOKEN, ping_url=server.url).run("job"):
        assert {"push", "ping"} <= ours()
    until(lambda: gc.collect() is None or not ours())


def test_a_forked_child_and_an_exit_hang_are_pushed_on_every_channel(tmp_path, server):
    source = """
        import os, threading, stallwatch
        told = threading.Event()
        watchdog = stallwatch.Watchdog(stall_after=0.5, on_incident=lambda _: told.set())
        with watchdog.run("parent"):
            pass
        if os.fork() == 0:
            with watchdog.run("child"):
                told.wait()
            watchdog.close()
            os._exit(0)
        os.wait()
        threading.Thread(target=told.wait, name="poller").start()
    """
    env = {
        "NOTIFLY_URL": server.url,
        "NOTIFLY_TOKEN": TOKEN,
        "STALLWATCH_NOTIFY": f"json://{server.address}",
    }
    assert run_program(tmp_path, source, env=env).returncode == 0
    titles = [push["title"] for push in server.pushes]
    assert sum(title.startswith('Stalled: "child"') for title in titles) == 2
    assert sum(title.startswith("Exit hang") for title in titles) == 2
