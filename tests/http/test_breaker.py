import threading
import time
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch import HttpLimits
from stallwatch.http import CircuitOpen
from stallwatch.http.breaker import MAX_ORIGINS, Breakers
from support import Clock, until
from support import http_server as does
from support.http_clients import SECRET, Sdk, in_step, in_thread

pytestmark = pytest.mark.usefixtures("quick_backoff")


def breaking(watch, failures, cooldown=600):
    limits = HttpLimits(attempts=1, breaker_failures=failures, breaker_cooldown=cooldown)
    return watch(http=limits)


def test_it_opens_across_runs_and_fails_fast_with_its_message(watch, server, connect):
    server.play(does.refuse(500))
    sdk, watchdog = connect(server), breaking(watch, 2)
    for said in ["says no", "says no", f"circuit breaker for {server.url} is open after 2"]:
        with pytest.raises(sdk.module.APIStatusError, match=said):
            in_step(watchdog, sdk.ask)
    [incident] = watchdog.opened
    assert (incident.kind, len(server.requests)) == ("breaker", 2)
    assert f"{server.url} has failed 2 times in a row" in str(incident)
    assert "HTTP 500" in str(incident)
    assert SECRET not in incident.to_json()


def test_exactly_one_probe_goes_through_and_its_answer_closes_it(watch, server, library, client):
    answer = threading.Event()
    server.play(does.refuse(500), lambda http: (answer.wait(), does.say("fine")(http)))
    watchdog = breaking(watch, 1, cooldown=0.1)
    in_step(watchdog, client.get, server.url)
    time.sleep(0.15)
    calls = [in_thread(in_step, watchdog, client.get, server.url) for _ in range(8)]
    until(lambda: sum(call.done() for call in calls) == 7)
    time.sleep(0.15)
    with pytest.raises(library.TransportError, match="a probe is on its way"):
        in_step(watchdog, client.get, server.url)
    answer.set()
    assert sum(isinstance(call.exception(30), CircuitOpen) for call in calls) == 7
    assert len(server.requests) == 2
    assert in_step(watchdog, client.get, server.url).is_success
    [opened], [closed] = watchdog.opened, watchdog.resolved
    assert opened.id == closed.id
    assert f"{server.url} answers again" in str(closed)


def test_a_probe_that_gets_only_keep_alives_leaves_it_open(watch, server, client):
    server.play(does.keep_alives())
    watchdog = watch(http=HttpLimits(first_byte=0.2, breaker_failures=1, breaker_cooldown=0.05))
    for _ in range(2):
        with pytest.raises(Exception, match="first_byte"):
            in_step(watchdog, client.get, server.url)
        time.sleep(0.1)
    assert (len(watchdog.opened), watchdog.resolved) == (1, [])


def test_streams_that_keep_dying_halfway_open_it(watch, server, client):
    server.play(does.keep_alives("Well"))
    watchdog = watch(http=HttpLimits(idle=0.1, breaker_failures=2))
    for said in ["idle", "idle", "circuit breaker"]:
        with pytest.raises(Exception, match=said):
            in_step(watchdog, client.get, server.url)


def test_the_callers_own_errors_and_scattered_failures_do_not_open_it(watch, server, client):
    statuses = [400, 401, 404, 422, 500, 200, 500, 200]
    server.play(*map(does.refuse, statuses))
    watchdog = breaking(watch, 2)
    assert [in_step(watchdog, client.get, server.url).status_code for _ in statuses] == statuses
    assert watchdog.opened == []


def test_a_rate_limit_that_passes_does_not_open_it(watch, server, connect):
    server.play(does.refuse(429), does.refuse(429), does.say("fine"))
    assert in_step(watch(http=HttpLimits(breaker_failures=1)), connect(server).ask) == "fine"


def test_each_origin_has_its_own(watch, server, client):
    server.play(does.refuse(500))
    watchdog = breaking(watch, 1)
    in_step(watchdog, client.get, server.url)
    with does.Server() as other:
        assert in_step(watchdog, client.get, other.url).is_success


def test_healthy_calls_run_side_by_side(watch, server, client):
    everyone = threading.Barrier(8, timeout=30)
    server.play(lambda http: (everyone.wait(), does.say("fine")(http)))
    watchdog = breaking(watch, 1)
    calls = [in_thread(in_step, watchdog, client.get, server.url) for _ in range(8)]
    assert all(call.result(60).is_success for call in calls)


def test_eight_agents_on_keep_alives_all_return_and_the_next_call_is_not_sent(watch, server):
    server.play(does.keep_alives())
    sdk = Sdk("openai", server.url)
    watchdog = watch(http=HttpLimits(first_byte=1, attempts=2, breaker_failures=8))
    calls = [in_thread(in_step, watchdog, sdk.ask, True) for _ in range(8)]
    assert all("first_byte" in str(call.exception(60)) for call in calls)
    sent = len(server.requests)
    with pytest.raises(Exception, match="circuit breaker"):
        in_step(watchdog, sdk.ask, True)
    assert 8 <= sent == len(server.requests) <= 16


class Ticket:
    def __init__(self, published):
        self.busy, self.publish = True, published.append


@given(st.lists(st.sampled_from(["ask", "ask", "fail", "fail", "answer", "drop", "wait"])))
def test_notifications_alternate_and_no_two_probes_are_out(moves):
    clock, published, out, probes = Clock(), [], [], []
    breakers = Breakers(2, 10, clock)
    for move in moves:
        if move == "wait":
            clock.now += 11
        elif move == "ask":
            with suppress(CircuitOpen):
                breakers.admit("o", ticket := Ticket(published))
                out.append(ticket)
                probes += [ticket] * breakers.is_open("o")
        elif out:
            ticket = out.pop(len(out) // 2)
            ticket.busy = False
            if move == "fail":
                breakers.failed("o", ticket, "HTTP 500", "job")
            elif move == "answer":
                breakers.answered("o", ticket, in_full=True)
            else:
                breakers.withdraw("o", ticket)
        assert sum(probe.busy for probe in probes) <= 1
        assert breakers.is_open("o") == len(published) % 2
    assert all(i.status == ("open", "resolved")[n % 2] for n, i in enumerate(published))


def test_it_remembers_a_bounded_number_of_origins():
    breakers = Breakers(1, 10)
    for number in range(MAX_ORIGINS + 1):
        breakers.failed(str(number), Ticket([]), "HTTP 500", "job")
    assert (breakers.is_open("0"), breakers.is_open("1")) == (False, True)
