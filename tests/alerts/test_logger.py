from support.alert_server import stall


def test_a_storm_is_logged_whole_but_its_diagnosis_only_a_few_times(watch, caplog):
    watchdog = watch()
    incidents = [*(stall() for _ in range(50)), stall(host="other.example.com")]
    for incident in incidents:
        watchdog.publish(incident)
    assert watchdog.flush()
    assert [record.incident for record in caplog.records] == incidents
    assert ["\n" in line for line in caplog.messages] == [True] * 3 + [False] * 47 + [True]
    assert incidents[49].run_id in caplog.messages[49]
