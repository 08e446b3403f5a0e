import logging

from support.alert_server import stall


def test_a_storm_is_logged_whole_but_its_diagnosis_only_a_few_times(watch, caplog):
    watchdog = watch()
    incidents = [*(stall() for _ in range(50)), stall(host="other.example.com")]
    for incident in incidents:
        watchdog.engine.publish(incident)
    assert watchdog.flush()
    assert [record.incident for record in caplog.records] == incidents
    assert ["\n" in line for line in caplog.messages] == [True] * 3 + [False] * 47 + [True]
    assert incidents[49].run_id in caplog.messages[49]


def test_a_logging_configuration_silences_it_by_level_only(watch, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("stallwatch"), "disabled", True)  # as dictConfig does
    watchdog = watch()
    watchdog.engine.publish(heard := stall())
    assert watchdog.flush()
    with caplog.at_level(logging.CRITICAL, "stallwatch"):
        watchdog.engine.publish(stall())
        assert watchdog.flush()
    assert [record.incident for record in caplog.records] == [heard]
