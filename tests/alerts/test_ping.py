import time

import pytest

import stallwatch
from stallwatch.alerts import ping
from stallwatch.monitor.monitor import Monitor
from support import PATIENCE, run_program, until
from support.alert_server import HANG


@pytest.fixture
def pinging(simulate, server, monkeypatch):
    """A watchdog on a test clock. `live(seconds)` gives the times of the pings so far."""
    monkeypatch.setattr(ping, "PATIENCE", PATIENCE)

    def make(**options):
        watchdog = simulate(ping_url=f"{server.url}/secret", stall_after=9999, **options)
        hooks = watchdog.engine.plugins.implementing("stallwatch_start")
        [plugin] = [hook.plugin for hook in hooks if isinstance(hook.plugin, ping.Ping)]
        start, times = watchdog.clock.now, []

        def live(seconds, doing=lambda: None):
            for _ in range(seconds):
                doing()
                assert plugin._pace.worker.call("due", PATIENCE)
                times.extend([watchdog.clock.now - start] * (len(server.requests) - len(times)))
                watchdog.clock.now += 1
            return times

        return watchdog, live

    return make


def test_progress_is_pinged_at_once_and_the_last_is_not_lost_in_a_quiet_spell(pinging):
    watchdog, live = pinging()
    with watchdog.run("job"):
        live(3, stallwatch.mark_progress)
        assert live(200) == [0, 20]


def test_heartbeats_and_idleness_are_not_pinged(pinging):
    watchdog, live = pinging()
    with watchdog.run("job"):
        assert live(100, stallwatch.heartbeat) == []
    assert live(100) == [100]


def test_a_human_wait_keeps_it_green(pinging):
    watchdog, live = pinging()
    with watchdog.run("job"), stallwatch.waiting_for_human():
        assert len(live(110)) == 6


def test_a_worker_can_stay_green_while_idle_but_not_while_stuck(pinging):
    watchdog, live = pinging(ping_when_idle=True)
    assert live(50) == [0, 20, 40]
    with watchdog.run("job"):
        assert live(100) == [0, 20, 40]


@pytest.mark.parametrize("flushing", [False, True])
@pytest.mark.parametrize("seconds", [1, 45, 59, 130])
def test_at_most_four_a_minute_and_one_is_left_for_the_exit(pinging, server, flushing, seconds):
    watchdog, live = pinging()

    def work():
        stallwatch.mark_progress()
        assert not flushing or watchdog.flush(PATIENCE)

    with watchdog.run("job"):
        times = live(seconds, work)
    watchdog.close()
    assert len(server.requests) == len(times) + 1
    times.append(seconds)
    assert all(fifth - first > 60 for first, fifth in zip(times, times[4:], strict=False))


def test_a_failed_ping_is_tried_again_but_not_for_ever(pinging, server, caplog):
    caplog.set_level(1)
    server.otherwise = 503
    watchdog, live = pinging()
    with watchdog.run("job"):
        live(1, stallwatch.mark_progress)
        assert live(200) == [0, 20, 40]
    assert caplog.text.count("answered 503") == 1
    assert "secret" not in caplog.text


@pytest.mark.parametrize("answer", [200, HANG])
def test_a_short_job_pings_before_it_exits(tmp_path, server, answer):
    server.otherwise = answer
    source = """
        import stallwatch
        with stallwatch.default_watchdog().run("job"):
            pass
    """
    done = run_program(tmp_path, source, env={"STALLWATCH_PING_URL": f"{server.url}/uuid"})
    assert done.returncode == 0
    assert [request.path for request in server.requests] == ["/uuid"]


def test_a_watchdog_for_each_job_keeps_one_pace_and_the_exit_its_ping(tmp_path, server):
    source = """
        import httpx, os, stallwatch
        for _ in range(8):
            with stallwatch.Watchdog() as watchdog, watchdog.run("job"):
                pass
        httpx.get(os.environ["STALLWATCH_PING_URL"] + "/ended")
    """
    run_program(tmp_path, source, env={"STALLWATCH_PING_URL": f"{server.url}/p"})
    assert [request.path for request in server.requests] == ["/p", "/p", "/p", "/p/ended", "/p"]


def test_a_ping_that_is_owed_outlives_its_watchdog(watch, server):
    for _ in range(4):
        with watch(ping_url=f"{server.url}/owed") as watchdog, watchdog.run("job"):
            pass
    [pace] = [pace for (_, url), pace in ping._paces.items() if url == f"{server.url}/owed"]
    pace._clock = lambda: time.monotonic() + 61
    until(lambda: pace.worker is None)
    assert len(server.requests) == 4


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pools_worker_pings_when_idle_only_if_it_asks_to(tmp_path, method):
    source = f"""
        import multiprocessing, stallwatch
        inherited = stallwatch.Watchdog(ping_when_idle=True)
        def show():
            made = inherited, stallwatch.Watchdog(), stallwatch.Watchdog(ping_when_idle=True)
            print(*(each.engine.pings_when_idle for each in made), flush=True)
        if __name__ == "__main__":
            show()
            multiprocessing.get_context("{method}").Process(target=show).start()
    """
    done = run_program(tmp_path, source, env={"STALLWATCH_PING_WHEN_IDLE": "1"})
    assert done.stdout == "True True True\nFalse False True\n"


def test_a_silent_ping_is_waited_for_once_and_briefly_in_a_child(watch, server, monkeypatch):
    server.otherwise, waits, call = HANG, [], ping.Worker.call
    monkeypatch.setattr(ping, "is_child", lambda: True)
    with watch(ping_url=f"{server.url}/silent") as watchdog, watchdog.run("job"):
        monkeypatch.setattr(ping.Worker, "call", lambda *a: waits.append(a[2]) or call(*a))
    assert waits == [ping.PATIENCE_IN_CHILD, 0]


def test_stop_hooks_get_only_the_time_that_the_flush_has_left(watch):
    left = []

    class Slow:
        @stallwatch.hookimpl
        def stallwatch_flush(self, timeout):
            time.sleep(timeout)

        @stallwatch.hookimpl
        def stallwatch_stop(self):
            left.append(watchdog.engine.time_to_close)

    (watchdog := watch(plugins=[Slow()])).engine.start()
    watchdog.close(0.5)
    assert left[0] <= 0.11


def test_an_idle_monitor_pings_once_it_serves(tmp_path, server):
    with Monitor(f"sqlite://{tmp_path}/s.db", ping_url=server.url, ping_when_idle=True) as monitor:
        assert monitor.engine not in ping._engines
        monitor.serve(until=lambda: server.requests)
