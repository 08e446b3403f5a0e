import pytest

from support import run_program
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


@pytest.mark.parametrize(
    ("setup", "heard"),
    [
        ("logging.config.dictConfig({'version': 1})", True),  # disables the loggers that exist
        ("logging.getLogger('stallwatch').disabled = True", False),
        ("logging.getLogger('stallwatch').setLevel(logging.CRITICAL)", False),
    ],
)
def test_only_the_programs_own_word_about_our_logger_silences_it(tmp_path, setup, heard):
    source = f"""
        import logging.config, stallwatch, threading
        told = threading.Event()
        watchdog = stallwatch.Watchdog(stall_after=0.1, on_incident=lambda _: told.set())
        {setup}
        with watchdog.run("job"):
            told.wait()
    """
    done = run_program(tmp_path, source, env={"STALLWATCH_MISSPELT": "is warned of first"})
    assert "is not a setting" in done.stderr
    assert ("Stalled" in done.stderr) == heard
