from datetime import timedelta

import pytest

from stallwatch import Recover, SettingError, Watchdog
from support import run_program


@pytest.mark.parametrize(
    "value", [90, 90.0, "90", "90s", " 90S ", "1.5m", "1m30s", "1m 30s", timedelta(seconds=90)]
)
def test_durations_are_read_as_people_write_them(value):
    settings = Watchdog(stall_after=value).settings
    assert (settings.stall_after, settings.silent_after) == (90, 90)


def test_fractions_of_a_second_are_kept():
    assert [Watchdog(stall_after=v).settings.stall_after for v in ("0.5", "0.5s", "500ms")] == [
        0.5
    ] * 3


def test_the_environment_fills_in_what_arguments_leave_out(monkeypatch):
    monkeypatch.setenv("STALLWATCH_STALL_AFTER", "5m")
    monkeypatch.setenv("STALLWATCH_SILENT_AFTER", "1")
    monkeypatch.setenv("STALLWATCH_BUDGETS", ' {"train": "1h"}\r\n')
    monkeypatch.setenv("STALLWATCH_ON_STALL", '{"*": {"retries": 3}, "charge": " Abort"}')
    monkeypatch.setenv("STALLWATCH_STORE", "")
    settings = Watchdog(silent_after=20).settings
    assert (settings.stall_after, settings.silent_after, settings.store) == (300, 20, None)
    assert settings.budgets == {"train": 3600}
    assert settings.on_stall.default == Recover(retries=3)
    assert settings.on_stall.table == {"charge": Recover()}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("stall_after", v) for v in (0, -1, "soon", "", True, float("nan"), float("inf"), [1])],
        ("silent_after", "-5s"),
        ("budgets", {"a": "x"}),
        ("budgets", "{not json"),
        ("budgets", [1]),
        ("on_stall", "explode"),
        ("on_stall", {"a": 3}),
        ("on_stall", {"retries": -1}),
        ("incident_log", "."),
        ("incident_log", f"{__file__}/log"),
        ("incident_log", 3),
        ("incident_log", '"/var/log/incidents.jsonl"'),
        ("incident_log", "~nobody-of-this-name/incidents.jsonl"),
        ("incident_log", "s3://bucket/incidents.jsonl"),
        ("incident_log", ""),
        ("on_stall", {"*": "retry", print: "abort"}),
        ("budgets", {print: 5}),
        ("clock", 0.5),
        ("plugins", [Watchdog]),
        ("on_incident", lambda: None),
        ("on_incident", "print"),
        ("plugins", [object()]),
        ("plugins", object()),
        ("ping_when_idle", "perhaps"),
    ],
)
def test_a_bad_argument_fails_at_construction_and_names_itself(name, value):
    with pytest.raises(SettingError, match=f"^{name}"):
        Watchdog(**{name: value})


def test_quotes_that_an_env_file_leaves_around_a_value_are_no_part_of_it(monkeypatch, tmp_path):
    monkeypatch.setenv("LOGS", str(tmp_path))
    monkeypatch.setenv("STALLWATCH_INCIDENT_LOG", '"$LOGS/log.jsonl"')
    monkeypatch.setenv("STALLWATCH_BUDGETS", """'{" train": "1h"}'\r""")
    monkeypatch.setenv("STALLWATCH_STORE", '""')
    settings = Watchdog().settings
    assert settings.incident_log == tmp_path / "log.jsonl"
    assert (settings.budgets, settings.store) == ({"train": 3600}, None)


@pytest.mark.parametrize(("value", "limit"), [("3", 3), ("never", 300)])
def test_install_takes_variables_that_are_loaded_before_the_first_run(tmp_path, value, limit):
    source = f"""
        import os, stallwatch
        watchdog = stallwatch.install()
        os.environ["STALLWATCH_STALL_AFTER"] = "{value}"
        stallwatch.watched(int)()
        os.environ["STALLWATCH_STALL_AFTER"] = "4"
        stallwatch.watched(int)()
        print(watchdog is stallwatch.default_watchdog(), watchdog.settings.stall_after)
    """
    done = run_program(tmp_path, source)
    assert done.stdout == f"True {limit}.0\n"
    assert ("STALLWATCH_STALL_AFTER" in done.stderr) == (value == "never")


def test_a_bad_variable_names_itself(monkeypatch):
    monkeypatch.setenv("STALLWATCH_STALL_AFTER", "ages")
    with pytest.raises(SettingError, match=r"STALLWATCH_STALL_AFTER.*'ages'"):
        Watchdog()


def test_a_misspelt_variable_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setenv("STALLWATCH_STAL_AFTER", "5")
    Watchdog()
    assert "the nearest is STALLWATCH_STALL_AFTER" in caplog.text


def test_the_nearest_variable_may_have_no_prefix(monkeypatch, caplog):
    monkeypatch.setenv("STALLWATCH_NOTIFLY_URL", "http://127.0.0.1")
    Watchdog()
    assert "the nearest is NOTIFLY_URL" in caplog.text


@pytest.mark.parametrize("name", ["human_limit", "caps", "incident_log", "ping_url", "run_id"])
def test_none_turns_off_what_is_off_by_default(monkeypatch, name):
    monkeypatch.setenv(f"STALLWATCH_{name.upper()}", "None")
    assert getattr(Watchdog().settings, name) is None
    with pytest.raises(SettingError, match="stall_after"):
        Watchdog(stall_after="none")


def test_a_repeated_flag_may_hold_a_list():
    settings = Watchdog(may_repeat=('["status", "wait"]', "poll, wait")).settings
    assert settings.may_repeat == ("status", "wait", "poll")


def test_with_no_launcher_each_bad_variable_is_named_and_the_good_ones_stay(tmp_path):
    source = "import stallwatch; print(stallwatch.default_watchdog().settings.stall_after)"
    variables = {"AUTO": "1", "STALL_AFTER": "7", "ON_STALL": "kill", "STORE": "off"}
    env = {f"STALLWATCH_{name}": value for name, value in variables.items()}
    done = run_program(tmp_path, source, env=env | {"NOTIFLY_TOKEN": "secret"})
    assert done.stdout == "7.0\n"
    named = [line.split()[1].rstrip(":") for line in done.stderr.splitlines()]
    assert named == ["on_stall", "notifly_url", "store"]
