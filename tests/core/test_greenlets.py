"""Hung greenlets, as under `celery -P gevent` or `gunicorn -k gevent`."""

import pytest

from support import run_program

PATCH = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}
PROGRAM = """
    {first}
    {second}
    import os, queue, socket, subprocess, threading, time
    server, lock, child = socket.create_server(("127.0.0.1", 0)), threading.Lock(), []
    def on_event():
        threading.Event().wait()
    def on_queue():
        queue.Queue().get()
    def on_sleep():
        time.sleep(600)
    def on_lock():
        with lock: pass
    def on_socket():
        socket.create_connection(server.getsockname()).recv(1)
    def on_subprocess():
        child.append(subprocess.Popen(["sleep", "600"])); child[0].wait()
    hangs = [on_event, on_queue, on_sleep, on_lock, on_socket, on_subprocess]
    now = [0]
    dog = stallwatch.Watchdog(stall_after=3, clock=lambda: now[0])
    lock.acquire()
    for hang in hangs:
        threading.Thread(target=dog.run(hang.__name__).call, args=[hang], daemon=True).start()
    while not child:
        time.sleep(0.1)
    time.sleep(0.3)
    now[0] = 4
    dog.look()
    dog.flush()
    child[0].kill()
    os._exit(0)
"""


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("library", PATCH)
def test_a_hung_greenlet_is_reported_with_its_own_line_and_wait(tmp_path, library, patch_first):
    pytest.importorskip(library)
    first, second = [PATCH[library], "import stallwatch"][:: 1 if patch_first else -1]
    done = run_program(tmp_path, PROGRAM.format(first=first, second=second))
    culprits = [incident["culprits"][0] for incident in done.incidents]
    kinds = ["event", "queue", "sleep", "lock", "socket", "subprocess"]
    assert sorted((c["path"][0], c["blocked_on"], c["where"]) for c in culprits) == sorted(
        (f"on_{kind}", kind, f"app.py:{7 + 2 * index}") for index, kind in enumerate(kinds)
    ), done.stderr


def test_a_greenlet_that_is_dropped_inside_a_step_ends_at_once(simulate):
    greenlet, ended = pytest.importorskip("greenlet"), []

    def work():
        try:
            greenlet.getcurrent().parent.switch()
        finally:
            ended.append(True)

    greenlet.greenlet(simulate().run("r").call).switch(work)
    assert ended
