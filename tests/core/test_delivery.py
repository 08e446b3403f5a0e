import json
import threading

import pytest

from stallwatch import Incident, hookimpl
from stallwatch.detectors.scene import Finding
from support import until


def incident():
    return Incident(kind="stall", run="r", summary="Stalled")


@pytest.mark.faults
@pytest.mark.parametrize("hook", ["start", "detect", "opened", "incident", "flush", "stop"])
def test_a_plugin_that_raises_touches_neither_the_program_nor_other_plugins(simulate, caplog, hook):
    def broken(self):
        raise ZeroDivisionError

    plugin = type("Broken", (), {f"stallwatch_{hook}": hookimpl(broken)})()
    with simulate(stall_after=1, plugins=[plugin]) as dog:
        with dog.run("r") as run:
            assert run.step("s").call(lambda: dog.advance(2) or "result") == "result"
        assert len(dog.opened) == 1
    assert caplog.text.count("the plugin Broken failed") == 1


def test_a_plugin_that_blocks_delays_no_other_and_flush_gives_up_on_it(watch):
    release = threading.Event()
    plugin = type(
        "Slow", (), {"stallwatch_incident": hookimpl(lambda self, incident: release.wait())}
    )
    dog = watch(plugins=[plugin()])
    dog.engine.publish(incident())
    assert until(lambda: dog.events)
    assert not dog.flush(0.1)
    release.set()
    assert dog.flush()


def test_a_full_queue_drops_and_counts(watch, monkeypatch, caplog):
    monkeypatch.setattr("stallwatch.engine.delivery.MAX_QUEUED", 5)
    entered, release = threading.Event(), threading.Event()
    dog = watch(on_incident=lambda _: (entered.set(), release.wait()))
    dog.engine.publish(incident())
    entered.wait()
    for _ in range(12):
        dog.engine.publish(incident())
    release.set()
    assert until(lambda: "on_incident missed 7 incidents" in caplog.text)


def test_a_detector_from_outside_is_heard(simulate):
    class TooManySteps:
        @hookimpl
        def stallwatch_detect(self, scene):
            for run in scene.runs:
                if run.completed > 2 and not run.cases:
                    yield Finding(kind="long", run=run, summary="Too long", over=lambda: False)

    dog = simulate(plugins=[TooManySteps()])
    with dog.run("r") as run:
        for number in range(5):
            run.step("s").call(int, number)
            dog.advance(1)
    assert [each.kind for each in dog.opened] == ["long"]


def test_on_incident_may_be_async(watch):
    heard = []

    async def listen(incident):
        heard.append(incident.kind)

    dog = watch(on_incident=listen)
    dog.engine.publish(incident())
    dog.flush()
    assert heard == ["stall"]


def test_a_cut_last_line_does_not_spoil_the_next(watch, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text('{"version": 1, "id"')
    dog = watch(incident_log=log)
    dog.engine.publish(incident())
    dog.flush()
    assert json.loads(log.read_text().splitlines()[1])["kind"] == "stall"


@pytest.mark.faults
def test_a_full_disk_is_logged_and_other_channels_go_on(simulate, caplog):
    dog = simulate(stall_after=1, incident_log="/dev/full")
    with dog.run("r"):
        dog.advance(2)
    assert len(dog.opened) == 1
    assert "No space left" in caplog.text
