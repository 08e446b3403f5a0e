"""The channels run on stallwatch's own threads, where imports and gevent are hazards."""

import ssl

import pytest
import trustme

from support import run_program
from support.alert_server import AlertServer

STAGES = """
    import os, sys
    def patch():
        from gevent import monkey
        monkey.patch_all()
    def start():
        load(), begin()
    def load():
        global dog
        import stallwatch
        address = os.environ["ADDRESS"]
        async def told(incident):
            pass
        dog = stallwatch.Watchdog(
            notifly_url=f"https://{address}/notifly",
            notifly_token="token",
            notify=[f"jsons://{address}/json", f"ntfys://{address}/topic?mode=private"],
            ping_url=f"https://{address}/ping",
            on_incident=told,
        )
    def begin():
        with dog.run("first"):
            pass
    def alert():
        from support.alert_server import stall
        with dog.run("job") as run, run.step("work"):
            dog.engine.publish(stall())
        assert dog.flush(30)
"""
CHANNELS = {"/notifly/message", "/json", "/", "/ping"}


@pytest.fixture
def run(tmp_path):
    """Runs the stages against a TLS server, and gives the process and the paths that it reached."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(trust := str(tmp_path / "authority.pem"))
    server = AlertServer()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    variables = {"SSL_CERT_FILE": trust, "REQUESTS_CA_BUNDLE": trust}

    def run(source):
        env = {"ADDRESS": f"localhost:{server.server_port}", **variables}
        done = run_program(tmp_path, STAGES + source, env=env)
        return done, {request.path for request in server.requests}

    with server:
        yield run


@pytest.mark.parametrize("order", ["start()", "patch(), start()", "load(), patch(), begin()"])
def test_no_channel_imports_anything_on_its_thread(run, order):
    done, reached = run(f"""
    from _thread import get_ident
    main, late = get_ident(), []
    class Finder:
        def find_spec(name, *_):
            if get_ident() != main:
                late.append(name)
    sys.meta_path.insert(0, Finder)
    {order}, alert()
    print(late)
    """)
    assert (done.stdout, reached) == ("[]\n", CHANNELS)


@pytest.mark.parametrize("order", ["patch(), start()", "start(), patch()"])
def test_every_channel_delivers_under_gevent(run, order):
    done, reached = run(f"""
    {order}, alert()
    import requests
    print(requests.get(f"https://{{os.environ['ADDRESS']}}/ping").status_code)
    """)
    assert done.stdout == "200\n", done.stderr
    assert reached == CHANNELS, done.stderr
    assert "did not reach" not in done.stderr
    assert "not affected" not in done.stderr


def test_a_request_of_ours_leaves_no_filter_on_the_programs_loggers(tmp_path):
    source = """
        import httpx, logging
        from stallwatch.alerts.secrecy import unlogged
        logger = logging.getLogger("httpx")
        with unlogged() as held:
            with unlogged():
                pass
            logger.warning("secret")
        print(len(held), logger.filters)
    """
    assert run_program(tmp_path, source).stdout == "1 []\n"
