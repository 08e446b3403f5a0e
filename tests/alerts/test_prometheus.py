from prometheus_client import CollectorRegistry, generate_latest

import stallwatch
from stallwatch.integrations.prometheus import Prometheus
from support.alert_server import stall


def test_the_metrics_follow_a_stall(simulate):
    registry = CollectorRegistry()
    watchdog = simulate(plugins=[Prometheus(registry)])

    def metrics():
        assert watchdog.flush()
        value, kind = registry.get_sample_value, {"kind": "stall"}
        return [
            value("stallwatch_open_runs"),
            value("stallwatch_seconds_since_progress"),
            value("stallwatch_incidents_total", kind),
            value("stallwatch_open_incidents", kind),
        ]

    assert metrics() == [0, 0, 0, 0]
    with watchdog.run("job"):
        watchdog.advance(400, tick=100)
        assert metrics() == [1, 400, 1, 1]
        with stallwatch.waiting_for_human():
            watchdog.advance(100, tick=100)
            assert metrics() == [1, 0, 1, 0]
    assert metrics() == [0, 0, 1, 0]


def test_labels_are_bounded(simulate):
    registry = CollectorRegistry()
    watchdog = simulate(plugins=[Prometheus(registry)])
    series = generate_latest(registry).count(b"\n")
    for number in range(100):
        watchdog.engine.publish(stall(f"run-{number}", kind=f"kind-{number}"))
    assert watchdog.flush()
    assert generate_latest(registry).count(b"\n") == series
    assert registry.get_sample_value("stallwatch_incidents_total", {"kind": "other"}) == 100
