"""Our threads take no signal, cause no warning, and start as soon as the process lets them."""

import sys

import pytest

from support import run_program

linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def test_a_signal_that_the_program_blocks_after_its_first_run_waits_for_it(tmp_path):
    source = """
        import os, signal, stallwatch
        with stallwatch.Watchdog(store="local").run("job"):
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            os.kill(os.getpid(), signal.SIGTERM)
            print(signal.sigwait({signal.SIGTERM}).name, signal.pthread_sigmask(0, ()))
    """
    done = run_program(tmp_path, source)
    assert (done.returncode, done.stdout) == (0, "SIGTERM {<Signals.SIGTERM: 15>}\n")


def test_what_a_callback_starts_has_the_programs_signal_mask(tmp_path):
    source = """
        import queue, signal, stallwatch, subprocess, sys
        SHOW = "import signal; print(*(each.name for each in signal.pthread_sigmask(0, ())))"
        masks = queue.Queue()
        def told(incident):
            masks.put(subprocess.check_output([sys.executable, "-c", SHOW], text=True))
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGUSR1})
        with stallwatch.Watchdog(stall_after=0.1, on_incident=told).run("job"):
            print(masks.get(), end="")
    """
    assert run_program(tmp_path, source).stdout == "SIGUSR1\n"


@pytest.mark.parametrize("then", ["run.step('first').call(int)", "dog.run('other').open().close()"])
def test_threads_that_could_not_be_started_at_first_are_started_later(tmp_path, then):
    source = f"""
        import stallwatch, threading
        told = threading.Event()
        threading.stack_size(2**60)  # no system has room for such a thread
        dog = stallwatch.Watchdog(stall_after=0.1, on_incident=lambda _: told.set())
        with dog.run("job") as run:
            print(dog.flush(), bool(dog.health()))
            threading.stack_size(0)
            {then}
            told.wait()
            print(bool(dog.health()))
    """
    done = run_program(tmp_path, source)
    assert done.stdout.split() == ["False", "False", "True"]
    assert done.stderr.count("can start no more threads") == 1
    assert done.incidents[0]["run"] == "job"


@linux
@pytest.mark.skipif(sys.version_info < (3, 12), reason="a fork gives no warning")
@pytest.mark.parametrize("own_threads", [0, 1])
def test_a_fork_warns_of_the_programs_threads_and_not_of_ours(tmp_path, own_threads):
    source = f"""
        import os, stallwatch, threading, warnings
        for _ in range({own_threads}):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        with warnings.catch_warnings(record=True) as caught, stallwatch.Watchdog() as dog:
            warnings.simplefilter("always")
            before = list(warnings.filters)
            with dog.run("job"):
                for _ in range(2):
                    if os.fork() == 0:
                        os._exit(warnings.filters != before)
                    assert os.wait()[1] == 0
            dog.close()
            print(len(caught), warnings.filters == before)
    """
    assert run_program(tmp_path, source).stdout == f"{2 * own_threads} True\n"


def test_watching_and_alerting_give_no_python_warning(tmp_path):
    source = """
        import asyncio, contextlib, logging, stallwatch, threading
        logging.getLogger("stallwatch").addHandler(logging.NullHandler())
        dog = stallwatch.Watchdog(stall_after=0.1, on_stall="abort", store="local")
        async def wait():
            await asyncio.Event().wait()
        with contextlib.suppress(stallwatch.StallError):
            asyncio.run(dog.run("task").acall(wait))
        with contextlib.suppress(stallwatch.StallError):
            dog.run("thread").call(threading.Event().wait)
    """
    done = run_program(tmp_path, source, before=("-W", "always"))
    assert (done.returncode, done.stderr) == (0, "")
    assert {each["run"] for each in done.incidents} == {"task", "thread"}
