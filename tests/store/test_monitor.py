"""The monitor's judgement, in simulated time."""

import pytest

from stallwatch.store.base import StoreError
from stallwatch.tracking.steps import Step, Wait


def begin(worker, name, id="order-17"):
    return Step(name, worker.run("review", id=id).open()).open()


def wait(step, *names, any=False, timed=False):
    made = Wait(step, names, any, timed)
    made.__enter__()
    return made


def cycle(world, **options):
    writer, critic = begin(world.worker(), "writer"), begin(world.worker(), "critic")
    return wait(writer, "critic"), wait(critic, "writer", **options)


def test_a_cycle_is_reported_within_three_seconds_and_again_if_it_recurs(world):
    monitor = world.monitor()
    _, closing = cycle(world)
    world.advance(3)
    [incident] = monitor.having("open")
    assert monitor.cached.reader.damaged == 0
    assert (incident.kind, sorted(incident.cycle)) == ("deadlock", ["critic", "writer"])
    closing.__exit__()
    world.advance(1)
    assert [each.id for each in monitor.having("resolved")] == [incident.id]
    wait(closing.step, "writer")
    world.advance(3)
    assert len({each.id for each in monitor.having("open")}) == 2


def test_a_stale_snapshot_makes_no_cycle(world):
    monitor, slow, quick = world.monitor(), world.worker(), world.worker()
    writer, critic = begin(slow, "writer"), begin(quick, "critic")
    asked = wait(writer, "critic")
    world.advance(1)
    asked.__exit__()  # which the store doesn't hear of for a while
    wait(critic, "writer")
    world.advance(5, silent=[slow])
    world.advance(3)
    assert monitor.having("open") == []


def test_turns_that_look_like_a_cycle_in_every_snapshot_make_none(world):
    monitor = world.monitor()
    waits = list(cycle(world))

    def take_turns():
        for index, old in enumerate(waits):
            old.__exit__()
            waits[index] = wait(old.step, *old.names)

    world.advance(5, take_turns)
    assert monitor.having("open") == []


def test_a_timed_wait_makes_no_cycle(world):
    monitor = world.monitor()
    cycle(world, timed=True)
    world.advance(4)
    assert monitor.having("open") == []


def test_a_parent_does_not_wait_for_a_step_that_it_only_set_off(world):
    class Detached(Step):
        detached = True

    monitor, writer = world.monitor(), begin(world.worker(), "writer")
    wait(Detached("notify", writer).open(), "critic")
    wait(begin(world.worker(), "critic"), "writer")
    world.advance(4)
    assert monitor.having("open") == []


def test_a_way_out_in_a_third_process_makes_no_cycle(world):
    monitor = world.monitor()
    wait(begin(world.worker(), "writer"), "critic", "editor", any=True)
    wait(begin(world.worker(), "critic"), "writer")
    editor = begin(world.worker(), "editor")
    world.advance(4)
    assert monitor.having("open") == []
    wait(editor, "writer")
    world.advance(3)
    assert len(monitor.having("open")) == 1


def test_what_a_process_reports_itself_is_not_reported_again(world):
    monitor, worker = world.monitor(stall_after=2), world.worker(stall_after=2)
    writer = begin(worker, "writer")
    wait(writer, "critic"), wait(Step("critic", writer.run).open(), "writer")
    begin(worker, "fetch", id=None)
    world.advance(6)
    assert sorted(incident.kind for incident in worker.opened) == ["deadlock", "stall"]
    assert monitor.having("open") == []


def test_a_shorter_limit_in_the_monitor_finds_the_stall_and_its_root_cause(world):
    monitors = [world.monitor(stall_after=3), world.monitor(stall_after=3)]
    wait(begin(world.worker(), "writer"), "fetcher")
    fetcher = begin(world.worker(), "fetcher")
    begin(world.worker(budgets={"train": 100}), "train", id=None)
    with begin(world.worker(), "approve", id=None).paused(human=True):
        world.advance(8)
    [incident] = [each for monitor in monitors for each in monitor.having("open")]
    assert (incident.kind, incident.chain) == ("stall", ["writer", "fetcher"])
    assert [culprit.path for culprit in incident.culprits] == [["review", "fetcher"]]
    world.advance(1, fetcher.progress)
    assert [each.id for m in monitors for each in m.having("resolved")] == [incident.id]


def test_heartbeats_do_not_hide_a_stall_from_the_monitor(world):
    monitor = world.monitor(stall_after=3)
    world.advance(6, begin(world.worker(), "spin").heartbeat)
    assert [incident.kind for incident in monitor.having("open")] == ["stall"]


@pytest.mark.parametrize("settings", [{}, {"budgets": {"other": 5}}])
def test_the_monitors_default_does_not_overrule_a_longer_limit(world, settings):
    monitor, worker = world.monitor(**settings), world.worker(stall_after=3600)
    begin(worker, "train")
    worker.advance(1000, tick=500)
    world.advance(3)
    assert monitor.having("open") == []


def test_the_monitors_ping_follows_progress_in_any_process_and_not_heartbeats(world):
    monitor, step = world.monitor(), begin(world.worker(), "fetch")
    world.advance(1)
    before = monitor.engine.last_progress
    world.advance(5, step.heartbeat)
    assert (monitor.engine.busy, monitor.engine.last_progress) == (True, before)
    step.run.close()
    world.advance(1)
    assert (monitor.engine.busy, monitor.engine.last_progress > before) == (False, True)


def test_a_second_monitor_resolves_what_the_first_one_opened(world):
    first = world.monitor()
    _, closing = cycle(world)
    world.advance(3)
    world.monitors.remove(first)
    second = world.monitor()
    world.advance(3)
    closing.__exit__()
    world.advance(4)
    assert second.having("open") == []
    assert [each.id for each in second.having("resolved")] == [first.having("open")[0].id]
    first.close()


def test_a_lost_process_is_one_incident_that_names_who_waits_on_it(world, lapse):
    monitor, doomed, idle = world.monitor(), world.worker(), world.worker()
    wait(begin(world.worker(), "writer"), "critic")
    begin(doomed, "critic"), begin(doomed, "other", id=None)
    finished = begin(idle, "done", id=None)
    world.advance(1)
    finished.run.close()
    world.advance(1)
    lapse()
    world.advance(9, silent=[doomed, idle])
    assert monitor.having("open") == []
    world.advance(6, silent=[doomed, idle])
    [incident] = monitor.having("open")
    assert (incident.kind, incident.chain) == ("process_lost", ["writer", "critic"])
    assert sorted(culprit.path[-1] for culprit in incident.culprits) == ["critic", "other"]


def test_a_lost_process_does_not_hide_a_cycle_in_the_runs_next_attempt(world, lapse):
    monitor, doomed = world.monitor(), world.worker()
    wait(begin(doomed, "critic"), "writer")
    world.advance(1)
    lapse()
    world.advance(11, silent=[doomed])
    cycle(world)
    world.advance(3, silent=[doomed])
    assert [each.kind for each in monitor.having("open")] == ["process_lost", "deadlock"]


def test_waking_from_sleep_loses_no_process(world, lapse):
    monitor = world.monitor()
    begin(world.worker(), "fetch")
    world.advance(1)
    lapse()
    monitor.poll(8 * 3600)
    assert monitor.having("open") == []


@pytest.mark.parametrize(("others_wrote_on", "losses"), [(True, 1), (False, 0)])
def test_silence_since_an_outage_is_a_loss_only_if_the_outage_was_the_monitors_own(
    world, lapse, monkeypatch, others_wrote_on, losses
):
    def refuse(batch):
        raise StoreError("down")

    monitor, silent, witness = world.monitor(), world.worker(), world.worker()
    begin(silent, "a", id=None), begin(witness, "b", id=None)
    world.advance(5)
    with monkeypatch.context() as patch:
        patch.setattr(monitor.store, "write", refuse)
        world.advance(1, silent=[silent])
        lapse()
    world.advance(9, silent=[silent])
    if not others_wrote_on:
        witness.advance(3)  # a gap in its writes, so recent that it can vouch for nothing
    world.advance(2, silent=[silent])
    assert len(monitor.having("open")) == losses


def test_an_emptied_store_loses_no_process_and_fills_again(world, place, lapse):
    monitor, ended, going = world.monitor(), world.worker(), world.worker()
    begin(ended, "a", id=None), begin(going, "b", id=None)
    world.advance(1)
    place.restart()
    lapse()
    world.advance(12, silent=[ended])
    assert monitor.having("open") == []
    assert list(monitor.cached.runs) == [
        (next(iter(going.engine.runs)).id, going.publisher.member.id)
    ]


@pytest.mark.parametrize(
    "body",
    [
        b"\xff{",
        b'{"version": 2, "data": {}}',
        b'{"version": 1, "data": {"type": "run", "id": "x", "moved": 1, "steps": []}}',
        b'{"version": 1, "data": {"type": "run", "id": "x", "moved": 1, "steps": '
        b'[{"id": 1, "parent": 1, "name": "a", "started": 1, "alive": 1}]}}',
    ],
)
def test_a_damaged_record_is_skipped_and_counted(world, place, body):
    begin(worker := world.worker(), "other", id=None)
    cycle(world)
    world.advance(1)
    place.damage(worker.publisher.member.id, "run-1", body)
    monitor = world.monitor()
    world.advance(3)
    assert (monitor.cached.reader.damaged, len(monitor.having("open"))) == (1, 1)


def retire(world, monitor):
    world.monitors.remove(monitor)
    monitor.close()


@pytest.mark.parametrize("ends_unwatched", [True, False])
def test_a_departed_monitors_incident_is_resolved_once(world, monkeypatch, ends_unwatched):
    monkeypatch.setattr("stallwatch.monitor.orphans.DEPARTED", -1)
    first = world.monitor()
    _, closing = cycle(world)
    world.advance(3)
    [opened] = first.having("open")
    retire(world, first)
    heirs = [world.monitor(), world.monitor()]
    if not ends_unwatched:
        world.advance(6)
        assert [heir.having("resolved") for heir in heirs] == [[], []]
        assert [each.id for each in heirs[0].engine.open_elsewhere] == [opened.id]
    closing.__exit__()
    world.advance(8)
    assert [heir.engine.open_elsewhere for heir in heirs] == [[], []]
    assert [heir.having("open") for heir in heirs] == [[], []]
    assert [each.id for heir in heirs for each in heir.having("resolved")] == [opened.id]


@pytest.mark.parametrize("kind", ["stall", "process_lost"])
def test_a_departed_monitors_incident_stays_open_while_the_trouble_may_last(
    world, lapse, monkeypatch, kind
):
    monkeypatch.setattr("stallwatch.monitor.orphans.DEPARTED", -1)
    first, worker = world.monitor(**{"stall_after": 3} if kind == "stall" else {}), world.worker()
    step, silent = begin(worker, "fetch"), [worker] * (kind == "process_lost")
    world.advance(1)
    lapse()
    world.advance(11, silent=silent)
    retire(world, first)
    second = world.monitor()
    world.advance(4, silent=silent)
    assert second.having("resolved") == []
    step.run.close()
    world.advance(4)
    assert [each.kind for each in second.having("resolved")] == [kind]


def test_an_alert_is_not_repeated_when_the_store_and_then_the_monitor_restart(world, place):
    first = world.monitor()
    cycle(world)
    world.advance(3)
    place.restart()
    world.advance(2)
    assert len(first.having("open")) == 1
    retire(world, first)
    second = world.monitor()
    world.advance(3)
    assert (len(second._cases.open), second.having("open")) == (1, [])
