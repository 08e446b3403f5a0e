from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch import Culprit
from stallwatch.alerts import storms as limits
from stallwatch.alerts.push import Push
from stallwatch.alerts.storms import Storms
from support.alert_server import stall


def resolved(incident):
    return replace(incident, status="resolved", outcome="Work has resumed.", lasted=1.0)


def play(events):
    """The pushes for (time, incident) pairs, each with the time at which it goes out."""
    storms, sent, now = Storms(), [], 0
    for at, incident in [*sorted(events, key=lambda event: event[0]), (1e9, None)]:
        while (due := storms.due()) <= at:
            now = max(now, due)
            if push := storms.take(now):
                sent.append((now, push))
        if incident:
            storms.add(incident, now := at)
    return sent


def titles(events):
    return [push.title.partition(": Stalled")[0] for _, push in play(events)]


def outage(count, spread, lasting):
    incidents = [stall(f"job-{n % 3}", step=f"step {'abc'[n % 3]}") for n in range(count)]
    opens = [(spread * n / count, each) for n, each in enumerate(incidents)]
    return opens + [(at + lasting, resolved(each)) for at, each in opens]


def test_a_lone_incident_is_pushed_at_once_and_so_is_its_recovery():
    [(first, alert), (second, recovery)] = play(outage(1, 0, lasting=30))
    assert first <= 0.1
    assert second <= 30.1
    assert (alert.title, alert.priority) == ('Stalled: "job-0" has made no progress for 10m 00s', 9)
    assert (recovery.priority, recovery.recovery, recovery.topic) == (2, True, alert.topic)


def test_an_outage_is_one_push_with_a_count_and_one_recovery():
    assert titles(outage(500, 0, 60)) == [
        "500 runs",
        "Resolved after 1m 00s: the stall in 500 runs",
    ]


def test_an_outage_that_spreads_over_seconds_gets_one_update():
    sent = play(outage(500, 20, 120))
    assert [push.priority for _, push in sent] == [9, 5, 2]
    assert sent[0][0] <= 0.1
    assert sent[1][1].title.startswith("Update, 500 runs")


@pytest.mark.parametrize("spread", [5, 100, 600])
def test_an_outage_folds_when_each_run_is_aborted_before_the_next_stalls(spread):
    sent = [push for _, push in play(outage(500, spread, lasting=0.001))]
    assert len(sent) <= 10
    assert sent[-1].recovery
    assert int(sent[-1].title.split()[-2]) >= 498


@pytest.mark.parametrize(
    "other",
    [
        stall("other", host="10.0.0.2:443"),
        stall("other", culprits=[Culprit(["other", "fetch"], "lock", "app.py:41")]),
        stall("other", host="10.0.0.1:443", kind="livelock"),
    ],
)
def test_an_unrelated_incident_in_a_storm_gets_its_own_push(other):
    storm = [(n / 100, stall(host="10.0.0.1:443")) for n in range(500)]
    [at] = [at for at, push in play([*storm, (2.0, other)]) if '"other"' in push.title]
    assert at <= 2.1


def test_steps_at_one_line_fold_if_only_numbers_tell_them_apart():
    def waiting(step):
        return 0, stall(culprits=[Culprit(["review", step], "event", "app.py:9", "waits")])

    sent = titles([waiting("page 1"), waiting("page 22"), waiting("billing")])
    assert [title[:7] for title in sent] == ["2 runs", "Stalled"]


def test_requests_from_one_line_fold_when_their_host_is_not_known():
    culprits = [Culprit(["review", step], "http", "app.py:9") for step in ("plan", "write")]
    assert titles([(0, stall(culprits=[culprit])) for culprit in culprits]) == ["2 runs"]


def test_a_run_that_is_left_behind_is_said_to_be():
    events = [event for event in outage(10, 0, 60) if event[1].status == "open"]
    events += [(60, resolved(incident)) for _, incident in events[1:]]
    [_, (_, update)] = play(events)
    assert update.lines[0] == "1 open, 9 resolved."


def test_an_old_stuck_run_does_not_mute_a_new_one():
    assert [push.priority for _, push in play([(0, stall()), (3600, stall())])] == [9, 9]


def test_an_escalation_is_pushed_at_top_priority_and_resolved_once():
    first = stall()
    events = [(0, first), (5, replace(first, status="escalated")), (9, resolved(first))]
    sent = [push for _, push in play(events)]
    assert [push.priority for push in sent] == [9, 10, 2]
    assert len({push.topic for push in sent}) == 1


def test_a_dead_end_has_no_recovery_message():
    first = stall(kind="dead_end")
    assert [push.priority for _, push in play([(0, first), (0, resolved(first))])] == [4]


def test_a_recovery_is_pushed_though_another_process_told_of_the_opening():
    assert [push.recovery for _, push in play([(0, resolved(stall()))])] == [True]


def test_past_the_limit_further_causes_share_one_push():
    sent = play([(0, stall(host=f"host{n}")) for n in range(100)])
    assert len(sent) == limits.MAX_NEW_STORMS + 1
    assert sent[-1][1].title.startswith("70 runs")
    assert sent[-1][1].lines[0].startswith("Too many causes")


def test_storms_that_nobody_takes_are_dropped_and_counted():
    storms = Storms()
    for n in range(limits.MAX_STORMS + 5):
        storms.add(stall(host=f"host{n}"), n * 10)
    assert storms.dropped == 5


@given(
    st.lists(
        st.tuples(st.floats(0, 200), st.floats(0.001, 200), st.sampled_from("ab")), max_size=20
    )
)
def test_every_alert_is_called_off_once_and_every_incident_is_counted(plans):
    events = []
    for at, lasting, host in plans:
        events += [(at, incident := stall(host=host)), (at + lasting, resolved(incident))]
    topics = {}
    for _, push in play(events):
        topics.setdefault(push.topic, []).append(push)
    for pushes in topics.values():
        assert pushes[0].priority == 9
        assert [push.recovery for push in pushes] == [False] * (len(pushes) - 1) + [True]
    ends = [pushes[-1].title.split() for pushes in topics.values()]
    assert sum(int(words[-2]) if words[-1] == "runs" else 1 for words in ends) == len(plans)


@given(st.integers(20, 3000), st.text(max_size=300))
def test_a_text_fits_any_limit_and_keeps_the_users_line(limit, name):
    lines = [
        "7 steps done.",
        f"a{name}:",
        f"  {'waits ' * 80}",
        "  at app.py:41",
        "b:",
        "  x" * 900,
    ]
    text = Push(f"Stalled: {name}", lines, 9, "topic").text(limit, titled=True)
    assert len(text) <= limit
    assert "app.py:41" in text or limit < 100


def test_only_processes_that_are_lost_together_share_a_push_and_each_is_named():
    def loss(name):
        summary = f'Process lost: {name} has not reported for 10.0s, with "job" open'
        return stall(kind="process_lost", summary=summary)

    names = {0: "a.py (pid 1)", 1: "b.py (pid 2)", 4: "c.py (pid 3)", 14: "d.py (pid 4)"}
    sent = play([(at, loss(name)) for at, name in names.items()])
    assert [(round(at), push.priority) for at, push in sent] == [(0, 10), (3, 5), (4, 10), (14, 10)]
    assert "Lost together: a.py (pid 1); b.py (pid 2)." in sent[1][1].lines
    assert ["c.py (pid 3)" in sent[2][1].title, "d.py (pid 4)" in sent[3][1].title] == [True, True]


def killed(incident):
    return replace(resolved(incident), stopped=True, outcome="The run was aborted.")


def worsened(incident):
    return replace(incident, status="escalated", urgency=9)


@pytest.mark.parametrize(("count", "title"), [(1, "Run stopped"), (5, "1 of 5 runs aborted")])
def test_a_killed_run_is_no_all_clear_even_among_runs_that_resumed(count, title):
    first, *others = incidents = [stall() for _ in range(count)]
    ends = [(5, killed(first)), *((6, resolved(each)) for each in others)]
    [_, (_, last)] = play([*((0, each) for each in incidents), *ends])
    assert not last.recovery
    assert title in last.title


def test_a_warning_that_worsens_pages_on_a_new_topic_and_one_recovery_closes_both():
    early = stall(urgency=4)
    late = worsened(early)
    failed = replace(late, urgency=None)
    sent = [push for _, push in play([(0, early), (9, late), (20, failed), (30, resolved(late))])]
    assert [push.priority for push in sent] == [4, 9, 10, 2]
    warning, page, again, over = sent
    assert warning.topic != page.topic == again.topic == over.topic
    assert (over.recovery, over.other_topics) == (True, [warning.topic])


def test_a_page_is_not_folded_into_the_warnings_of_its_cause():
    warnings = [stall(urgency=4) for _ in range(3)]
    events = [*((0, each) for each in warnings), (9, worsened(warnings[0]))]
    events += [(20, resolved(warnings[0])), (40, stall())]
    sent = [push for _, push in play(events)]
    assert [push.priority for push in sent] == [4, 9, 2, 9]
    assert (sent[2].topic, sent[2].other_topics) == (sent[1].topic, [])


def test_a_page_is_not_lost_among_too_many_warnings():
    events = [(0, stall(host=f"host{n}", urgency=4)) for n in range(100)]
    assert play([*events, (1, stall(host="other"))])[-1][1].priority == 9


def test_recoveries_that_another_process_opened_close_each_of_their_topics():
    plain, late = stall(), worsened(stall(urgency=4))
    [(_, push)] = play([(0, resolved(plain)), (0, resolved(late))])
    opened = [play([(0, each)])[0][1].topic for each in (plain, late)]
    assert set(opened) <= {push.topic, *push.other_topics}


def test_a_storm_that_another_process_told_of_is_closed_only_with_its_last_incident():
    first, second = stall("job-1"), stall("job-2")
    elsewhere = [second, replace(stall("job-3"), kind="deadlock")]
    storms = Storms(lambda: elsewhere)
    storms.add(resolved(first), 0)
    assert [storms.take(10), storms.take(20, flush=True)] == [None, None]
    assert 20 < storms.due() < 30
    elsewhere.remove(second)
    storms.add(resolved(second), 30)
    push = storms.take(40)
    assert (push.recovery, push.topic, push.other_topics) == (True, first.id, [second.id])
    assert storms.take(50, flush=True) is None
