"""Apprise's real plugins, with the services' addresses pointed at a loopback server."""

import json
import sys
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
import requests

from stallwatch import Culprit, SettingError, Watchdog
from stallwatch.alerts.notify import services
from support import PATIENCE
from support.alert_server import stall

SLACK = "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7F"
DISCORD = f"discord://{'1' * 24}/{'t' * 64}"
TELEGRAM = "tgram://123456789:abcdefg_hijklmnop/100"
PAGERDUTY = "pagerduty://routing@apikey"
TEAMS = "workflows://teams.example.com:443/workflow/signature"
SMS = f"twilio://AC{'a' * 32}:{'b' * 32}@15550100000/15550100001"


@pytest.fixture(autouse=True)
def every_service_is_on_loopback(server, monkeypatch):
    real = requests.Session.request
    monkeypatch.setattr(
        requests.Session,
        "request",
        lambda self, method, url, **options: real(
            self, method, server.url + urlsplit(url).path, **options
        ),
    )


@pytest.fixture
def send(watch):
    def send(url, *incidents):
        watchdog = watch(notify=url)
        for incident in incidents:
            watchdog.engine.publish(incident)
            assert watchdog.flush(PATIENCE)

    return send


def each_level():
    first = stall()
    return first, replace(first, status="resolved"), stall(kind="deadlock"), stall(kind="dead_end")


def test_priorities_are_mapped(send, server):
    send(f"ntfy://{server.address}/topic", *each_level())
    assert [r.headers["X-Priority"] for r in server.requests] == ["high", "low", "max", None]
    server.requests.clear()
    send(f"gotify://{server.address}/token", *each_level())
    assert [push["priority"] for push in server.pushes] == [9, 2, 10, 5]
    server.requests.clear()
    send(f"json://{server.address}", *each_level())
    assert [push["type"] for push in server.pushes] == ["failure", "success", "failure", "warning"]


def test_a_priority_in_the_url_stands(send, server):
    send(f"ntfy://{server.address}/topic?Priority=min", stall())
    assert server.requests[0].headers["X-Priority"] == "min"


def test_a_recovery_resolves_the_page(send, server):
    send(PAGERDUTY, *each_level()[:2])
    assert [push["event_action"] for push in server.pushes] == ["trigger", "resolve"]
    assert len({push["dedup_key"] for push in server.pushes}) == 1


PAGERS = {
    "opsgenie://key": "/v2/alerts",
    "opsgenie://key?entity=agents": "/v2/alerts",
    "jira://key": "/jsm/ops/integration/v2/alerts",
}


@pytest.mark.parametrize("url", PAGERS)
@pytest.mark.parametrize("same_process", [True, False])
def test_a_recovery_closes_its_own_alert_and_no_other(send, server, url, same_process):
    server.body = b'{"result": "Request will be processed", "requestId": "r"}'
    first, second = stall(host="one"), stall(host="two")
    over = replace(first, status="resolved")
    for incidents in [(first, second, over)] if same_process else [(first, second), (over,)]:
        send(url, *incidents)
    close = f"{PAGERS[url]}/{server.pushes[0]['alias']}/close?identifierType=alias"
    assert [request.path for request in server.requests] == [PAGERS[url], PAGERS[url], close]
    assert server.requests[2].headers["Authorization"] == "GenieKey key"


def test_a_killed_run_leaves_its_page_open(send, server):
    server.body = b'{"requestId": "r"}'
    first = stall()
    last = replace(first, status="resolved", stopped=True)
    send("opsgenie://key", first, last)
    assert server.requests[1].path.endswith("/notes?identifierType=alias")
    assert server.pushes[1]["note"].startswith("Run stopped")
    server.requests.clear()
    send(PAGERDUTY, first, last)
    assert [push["event_action"] for push in server.pushes] == ["trigger", "trigger"]


def test_a_warning_that_worsens_is_a_new_page_and_both_are_resolved(send, server):
    early = stall(urgency=4)
    late = replace(early, status="escalated", urgency=9)
    send(PAGERDUTY, early, late, replace(late, status="resolved"))
    warning, page, *ends = server.pushes
    assert [push["payload"]["severity"] for push in (warning, page)] == ["warning", "critical"]
    assert warning["dedup_key"] != page["dedup_key"]
    closed = {push["dedup_key"] for push in ends if push["event_action"] == "resolve"}
    assert closed == {warning["dedup_key"], page["dedup_key"]}


def test_one_variable_may_hold_several_urls(send, server):
    send(f"json://{server.address}/a, json://{server.address}/b", stall())
    assert sorted(request.path for request in server.requests) == ["/a", "/b"]


@pytest.mark.parametrize(
    ("url", "markup"),
    [(SLACK, "<b>"), (TELEGRAM, "<b>x"), (DISCORD, "**bold**"), (TEAMS, "[link](")],
)
def test_names_stay_text(send, server, url, markup):
    name = "@everyone <!channel> <@U1> <at>Ann</at> <b>x</b> **bold** [link](http://x)"
    send(url, stall(name, step=name))
    sent = json.dumps(server.pushes[0], ensure_ascii=False)
    assert "everyone" in sent
    assert not [text for text in ("@everyone", "<!channel", "<@U1", "<at>", markup) if text in sent]
    assert '"mrkdwn": true' not in sent


@pytest.mark.parametrize(("url", "limit"), [(PAGERDUTY, 1500), (DISCORD, 2200), (SMS, 500)])
def test_a_long_message_is_cut_so_that_the_diagnosis_survives(send, server, url, limit):
    culprits = [Culprit(["run", "x" * 120], "lock", f"app.py:4{n}", "w" * 500) for n in range(5)]
    send(url, stall(culprits=culprits, chain=["waiter"] * 400))
    [request] = server.requests
    assert len(request.body) < limit
    assert "Stalled" in request.body
    assert "40" in request.body.rpartition("app")[2] or "py:40" in request.body


@pytest.mark.parametrize(
    "url", ["slack://secret", "nonsense://secret", "secret", "tgram://secret/1"]
)
def test_a_bad_url_fails_at_construction_without_its_secret(url, caplog, server):
    caplog.set_level(1)
    with pytest.raises(SettingError, match=r"notify .* URL 2") as caught:
        Watchdog(notify=[f"json://{server.address}", url])
    assert "secret" not in f"{caught.value} {caplog.text}"


def test_a_refusal_is_explained_without_the_url(send, server, caplog):
    caplog.set_level(1)
    server.otherwise = 403
    send(f"ntfy://{server.address}/secret", stall())
    send(f"json://{server.address}/secret", stall())
    assert len(server.requests) == 2
    assert "did not reach ntfy (notify URL 1): the server answered 403" in caplog.text
    assert "secret" not in caplog.text


def test_without_apprise_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(SettingError, match=r"stallwatch\[notify\]"):
        Watchdog(notify=[SLACK])


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("json://localhost/a, json:/localhost/secret", "URL 2"),
        ("json//localhost/secret, json://localhost/b", "URL 1"),
        ("secret json://localhost/b", "URL 1"),
        ("json://localhost/a,json:localhost/secret", "runs on"),
        ("json://localhost/secret # ops", "runs on"),
        ("['json://localhost/secret']", r'double quotes as in \["ntfy'),
    ],
)
def test_a_slip_in_a_list_fails_at_construction_without_its_secret(typed, cause):
    with pytest.raises(SettingError, match=cause) as caught:
        Watchdog(notify=typed)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "typed",
    [
        "{}, {},",
        "{};{}",
        "{}\r\n{}",
        '"{} {}"',
        "'{}', '{}'",
        "{}/1, 2 mailto://me:ab cd@example.com?to=a@example.com, b@example.com&name=A B",
    ],
)
def test_lists_as_people_type_them(typed):
    assert len(services([typed.format(TELEGRAM, SLACK)])) == 2
