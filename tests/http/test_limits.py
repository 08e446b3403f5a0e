from dataclasses import replace
from datetime import timedelta

import pytest

from stallwatch import HttpLimits, SettingError, Watchdog


def test_durations_are_read_as_in_other_settings():
    limits = HttpLimits(connect=3, first_byte=" 2m ", idle=timedelta(seconds=9), total=None)
    assert (limits.connect, limits.first_byte, limits.idle, limits.total) == (3, 120, 9, None)
    assert replace(limits, attempts=5).attempts == 5


def test_the_defaults_spare_a_model_that_reasons_for_ten_minutes():
    limits = HttpLimits()
    assert min(limits.first_byte, limits.idle, limits.total) > 600


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("connect", 0),
        ("first_byte", "soon"),
        ("idle", -1),
        ("total", float("nan")),
        ("attempts", 0),
        ("attempts", 1.5),
        ("attempts", None),
        ("breaker_failures", True),
        ("breaker_cooldown", None),
        ("firstbyte", 1),
    ],
)
def test_a_bad_value_names_its_field(name, value):
    with pytest.raises(SettingError, match=f"^{name}: "):
        HttpLimits(**{name: value})


def test_limits_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("STALLWATCH_HTTP", '{"first_byte": "90s", "attempts": "2"}')
    assert Watchdog().settings.http == HttpLimits(first_byte=90, attempts=2)
    monkeypatch.setenv("STALLWATCH_HTTP", '{"idle": "never"}')
    with pytest.raises(SettingError, match=r"STALLWATCH_HTTP.*idle"):
        Watchdog()
