"""Waits that only a process of their own can stage, since nothing would end them."""

import sys

import pytest

from support import run_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PROGRAM = """
    import multiprocessing as mp, os, pty, select, smtplib, socket, stallwatch, tenacity, threading
    from support import until
    dog, server = stallwatch.Watchdog(), socket.create_server(("127.0.0.1", 0))
    def fail():
        raise ValueError
    def work():
        {}
    with dog.run("r") as run:
        threading.Thread(target=run.step("s").call, args=[work], daemon=True).start()
        def seen():
            culprit = dog.engine.dump(run).culprits[0]
            return culprit.reason == {!r} and {!r} in f"{{culprit.blocked_on}}: {{culprit.detail}}"
        until(seen)
        os._exit(0)
"""
WAITS = {
    "fifo": ("os.mkfifo('pipe'); open('pipe')", "file: opens a named pipe"),
    "device": ("os.read(pty.openpty()[0], 1)", "file: waits on a terminal"),
    "full_pipe": (
        "os.dup2(os.pipe()[1], 1); print('x' * 10**7)",
        "subprocess: writes to standard output, which is a pipe that is full",
    ),
    "process_lock": ("lock = mp.Lock(); lock.acquire(); lock.acquire()", "lock: waits for a lock"),
    "event": ("mp.Event().wait()", "event: waits for an event that nobody has set, and no timeout"),
    "select": (
        "s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('127.0.0.1', 0)); s.recv(1)",
        "socket: waits for I/O",
    ),
    "socket": ("smtplib.SMTP(*server.getsockname(), 'me')", "inside smtplib.SMTP.__init__"),
    "sleep": (
        "tenacity.retry(wait=tenacity.wait_fixed(600))(fail)()",
        "sleep: sleeps before it tries a failed call again",
    ),
}


@pytest.mark.parametrize("reason", WAITS)
def test_a_wait_is_named(tmp_path, reason):
    line, words = WAITS[reason]
    done = run_program(tmp_path, PROGRAM.format(line, reason, words))
    assert done.returncode == 0, done.stderr


def test_an_installed_demo_has_its_own_lines_and_a_commands_stub_has_none(tmp_path):
    source = """
        import sys, sysconfig, stallwatch
        from stallwatch.cpython.frames import calling_line
        def line_in(file, module):
            names = {"__name__": module, "main": stallwatch.install, "ask": calling_line}
            return eval(compile("ask()", file, "eval"), names)
        print(line_in(sysconfig.get_path("scripts") + "/tool", "tool"))
        print(line_in("/site-packages/stallwatch/demo/hangs.py", "stallwatch.demo.hangs"))
    """
    lines = run_program(tmp_path, source).stdout.split()
    assert lines == ["app.py:6", "stallwatch/demo/hangs.py:1"]
