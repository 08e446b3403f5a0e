"""Watching leaves nothing behind in the process, and lets nothing private out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch import hookimpl
from stallwatch.model.names import plain
from support import run_program


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("postgresql://app:hunter2@db:5432/shop", "postgresql://db:5432/shop"),
        ("query postgres://app:a/b@c?d#e@db/shop now", "query postgres://db/shop now"),
        ("redis://:hunter2@cache", "redis://cache"),
        ("https://hunter2@git.example.com/repo", "https://git.example.com/repo"),
        ("https://example.com/mcp?key=hunter2#hunter2", "https://example.com/mcp"),
        ("https://example.com/s/Zm9vYmFyYmF6aHVudGVyMg/sse", "https://example.com/s/***/sse"),
        ("https://example.com/bot12:hunter2/send", "https://example.com/***/send"),
        ("jdbc:sqlserver://db;user=app;password=hunter2", "jdbc:sqlserver://db"),
        ('"http://a:hunter2@b" and "http://c?hunter2"', '"http://b" and "http://c"'),
        ("https://example.com/@writer/essay", "https://example.com/@writer/essay"),
        ("writer:draft@2", "writer:draft@2"),
    ],
)
def test_a_url_in_a_name_loses_its_credentials(name, shown):
    assert plain(name) == plain(shown) == shown


@given(st.text(st.characters(min_codepoint=33, max_codepoint=126), max_size=200))
def test_no_password_is_shown_whatever_it_holds_and_wherever_the_name_is_cut(rest):
    assert plain(f"db://app:hunter2{rest}@host") == "db://host"


def test_no_field_of_an_incident_holds_a_names_credentials(simulate):
    dog, url = simulate(stall_after=1), "postgres://app:hunter2@db/shop"
    with dog.run(url, id=url) as run:
        run.step(url).call(int)
        with run.step(f"query {url}", agent=url):
            dog.advance(2)
    [incident] = dog.opened
    assert "postgres://db/shop" in str(incident)
    assert "hunter2" not in incident.to_json()


@pytest.mark.faults
def test_the_message_of_an_exception_stays_out_of_the_log(simulate, caplog):
    prompt = "my card is " + "4111"

    class Careless:
        @hookimpl
        def stallwatch_start(self):
            raise ValueError(prompt) from KeyError(prompt)

    with simulate(plugins=[Careless()]).run("job"):
        [record] = caplog.records
    assert "ValueError" in caplog.text
    assert "in stallwatch_start" in caplog.text
    assert prompt not in repr(vars(record))


def test_closing_the_last_watchdog_takes_back_every_change_and_a_run_makes_them_again(tmp_path):
    source = """
        import httpx, logging, signal, stallwatch, threading, time
        def state():
            return (
                time.sleep, threading.excepthook, list(logging.getLogger("asyncio").filters),
                [signal.getsignal(number) for number in signal.valid_signals()],
                httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request,
            )
        before = state()
        first, second = (stallwatch.Watchdog(on_stall="abort") for _ in "12")
        with first, first.run("job"):
            pass
        print(state() == before)
        second.close()
        print(state() == before)
        with first, first.run("job"):
            print(sum(a != b for a, b in zip(state(), before)))
        print(state() == before)
    """
    assert run_program(tmp_path, source).stdout.split() == ["False", "True", "6", "True"]


def test_closing_takes_back_what_an_interrupt_has_needed(tmp_path):
    source = """
        import contextlib, stallwatch, sys, threading
        def tools():
            return [sys.monitoring.get_tool(n) for n in range(6) if hasattr(sys, "monitoring")]
        before = tools()
        for _ in range(2):
            with stallwatch.Watchdog(stall_after=0.1, on_stall="abort") as dog:
                with contextlib.suppress(stallwatch.StallError), dog.run("job"):
                    threading.Event().wait()
            print(tools() == before)
    """
    assert run_program(tmp_path, source).stdout.split() == ["True", "True"]


def test_a_program_that_joins_all_its_threads_meets_none_of_ours(tmp_path):
    source = """
        import stallwatch, threading
        told = threading.Event()
        dog = stallwatch.Watchdog(stall_after=0.1, on_incident=lambda _: told.set())
        with dog.run("job"):
            told.wait()
        dog.flush()
        print(threading.active_count())
    """
    assert run_program(tmp_path, source).stdout == "1\n"


def test_a_pool_that_is_imported_late_and_holds_the_exit_is_named(tmp_path):
    source = """
        import stallwatch, threading
        told = threading.Event()
        limits = {"stall_after": 0.3, "budgets": {"job": 60}}
        with stallwatch.Watchdog(**limits, on_incident=lambda _: told.set()).run("job"):
            from concurrent.futures import ThreadPoolExecutor
            ThreadPoolExecutor(1).submit(told.wait)
    """
    assert "exit_hang" in [each["kind"] for each in run_program(tmp_path, source).incidents]
