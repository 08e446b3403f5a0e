"""What the HTTP layer does to the process as a whole."""

import pytest

from support import http_server as does
from support import run_program


def test_closing_the_last_watchdog_undoes_every_patch(tmp_path):
    source = """
        import importlib, importlib.util, stallwatch
        places = [
            "httpx.HTTPTransport", "httpx.AsyncHTTPTransport", "httpx2.HTTPTransport",
            "httpcore._backends.sync.SyncStream", "httpcore._synchronization.Lock",
            "urllib3.HTTPConnectionPool", "aiohttp.ClientSession", "aiohttp.BaseConnector",
        ]
        kinds = [
            getattr(importlib.import_module(module), name)
            for module, _, name in (place.rpartition(".") for place in places)
            if importlib.util.find_spec(module.partition(".")[0])
        ]
        now = lambda: [dict(vars(kind)) for kind in kinds]
        before = now()
        for _ in range(2):
            with stallwatch.Watchdog():
                stallwatch.Watchdog().close()
                assert all(a != b for a, b in zip(before, now()))
            assert now() == before
    """
    done = run_program(tmp_path, source)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("order", ["patch(), start()", "start(), patch()"])
@pytest.mark.parametrize("name", ["httpx", "requests"])
def test_greenlets_keep_their_deadlines_and_take_turns(tmp_path, server, order, name):
    pytest.importorskip(name)
    server.play(does.refuse(503), does.keep_alives())
    source = f"""
        from gevent import joinall, monkey, spawn
        patch = monkey.patch_all
        def start():
            global dog
            import stallwatch
            dog = stallwatch.Watchdog(http=stallwatch.HttpLimits(first_byte=2, attempts=2))
        {order}
        import {name} as library
        def ask():
            try:
                with dog.run("job") as run, run.step("ask"):
                    library.get("{server.url}")
            except Exception as error:
                print("first_byte" in str(error))
        def beside():
            print("beside")
        joinall([spawn(ask), spawn(beside)])
    """
    done = run_program(tmp_path, source)
    assert (done.stdout.split(), len(server.requests)) == (["beside", "True"], 2), done.stderr
