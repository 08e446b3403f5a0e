import pytest

import stallwatch
from stallwatch.alerts import ping
from support import PATIENCE, run_program
from support.alert_server import HANG


@pytest.fixture
def pinging(simulate, server, monkeypatch):
    """A watchdog on a test clock. `live(seconds)` gives the times of the pings so far."""
    monkeypatch.setattr(ping, "PATIENCE", PATIENCE)

    def make(**options):
        watchdog = simulate(ping_url=f"{server.url}/secret", stall_after=9999, **options)
        hooks = watchdog.plugins.implementing("stallwatch_start")
        [plugin] = [hook.plugin for hook in hooks if isinstance(hook.plugin, ping.Ping)]
        start, times = watchdog.clock.now, []

        def live(seconds, doing=lambda: None):
            for _ in range(seconds):
                doing()
                assert plugin._worker.call("due", PATIENCE)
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
