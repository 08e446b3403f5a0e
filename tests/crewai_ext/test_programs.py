"""Whole programs, each in a process of its own, which has to end by itself."""

import json
from pathlib import Path

import pytest

from support import run_program

EXAMPLE = Path(__file__).parents[2] / "examples" / "crewai_crew.py"


def test_the_example_reports_its_hang_and_finishes(tmp_path):
    done = run_program(tmp_path, EXAMPLE.read_text())
    assert done.returncode == 0, done.stderr
    assert "Lyon holds 40 pallets." in done.stdout
    assert "count_stock" in done.stderr
    assert [incident["status"] for incident in done.incidents] == ["open", "resolved"]


def test_install_watches_everything_once_and_abandoned_threads_do_not_hold_up_exit(tmp_path):
    source = """
        import stallwatch
        watchdog = stallwatch.install()

        from crewai.flow import Flow, start
        from crewai_ext.crews import Flaky, Wedged, clerk, crew_of

        class Job(Flow):
            @start()
            def fetch(self):
                Wedged()()

        for kickoff in (
            crew_of(None, clerk(Wedged())).kickoff,
            crew_of(watchdog, clerk(Flaky())).kickoff,
            lambda: clerk(Flaky()).kickoff("Go."),
            Job().kickoff,
        ):
            try:
                kickoff()
            except stallwatch.StallError as error:
                print("path", *error.incident.culprits[0].path, sep="/")
    """
    settings = {"STALLWATCH_BUDGETS": '{"fetch": 0.3}', "STALLWATCH_ON_STALL": "abort"}
    done = run_program(tmp_path, source, env=settings)
    assert done.returncode == 0, done.stderr
    assert [line for line in done.stdout.splitlines() if line.startswith("path/")] == [
        "path/crew/Clerk/task 1/fetch",
        "path/crew/Clerk/task 1/fetch",
        "path/Clerk/fetch",
        "path/Job/fetch",
    ]
    assert sum(incident["status"] == "open" for incident in done.incidents) == 4


@pytest.mark.timeout(660)
def test_the_result_is_the_same_without_each_seam(tmp_path):
    """Each fork hides one place from the adapter, as if CrewAI had renamed it."""
    source = """
        import json, logging, os
        from crewai.flow import Flow, and_, listen, start
        from crewai_ext.crews import agent_of, clerk, crew_of, saying, task_of
        from stallwatch import Watchdog
        from stallwatch.adapter import table
        from stallwatch_crewai import seams, watch

        class Job(Flow):
            _skip_auto_memory = True

            @start()
            def hire(self):
                first = task_of(clerk(str, role="First"), async_execution=True)
                crew = watch(crew_of(None, first, clerk(str, native=False)), watchdog)
                return [each.raw for each in crew.kickoff_for_each([{}])[0].tasks_output]

            @listen(and_(hire, "never"))
            def unreached(self):
                pass

        def in_fork(work):
            ours, theirs = os.pipe()
            if os.fork() == 0:
                try:
                    os.write(theirs, json.dumps(work()).encode())
                finally:
                    os._exit(0)
            os.close(theirs)
            with open(ours) as pipe:
                return json.loads(pipe.read() or "null")

        def without(gone):
            global watchdog
            get, read, said = seams.get, seams.read, []
            seams.get = lambda place, why: get(place + "_gone" * (place == gone), why)
            hidden = lambda name: name + "_gone" * gone.endswith(f".{name}")
            seams.read = lambda of, name, why: read(of, hidden(name), why)
            table.getattr = lambda of, name, *default: getattr(of, hidden(name), *default)
            logging.getLogger("stallwatch").addFilter(lambda record: said.append(record))
            watchdog = Watchdog(on_stall="retry")
            result = watch(Job(), watchdog).kickoff()
            told = sum("_gone" in record.getMessage() for record in said)
            return result, told, any(record.exc_info for record in said)

        places = in_fork(lambda: seams.probe() or list(seams.found))
        private = [place for place in places if "._" in place or ":_" in place]
        unused = [*seams.found, "crewai.flow.runtime:Flow._start_condition"]  # or wrapped at import
        gone = [place for place in private if place not in unused]
        with open("results.json", "w") as file:
            json.dump({name: in_fork(lambda: without(name)) for name in gone}, file)
    """
    done = run_program(tmp_path, source, timeout=600)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results) > 10
    assert results == {name: [["a", "a"], 1, False] for name in results}
