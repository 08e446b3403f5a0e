"""The callback and `watch`: what they watch, what they leave alone, and what they name."""

import copy
import warnings

import pytest
from crewai import LLM, CheckpointConfig, Crew
from crewai.events import crewai_event_bus
from crewai.flow import Flow
from crewai_ext.crews import KICKOFFS, Flaky, agent_of, clerk, crew_of, saying, task_of

import stallwatch_crewai
from stallwatch import StallError
from stallwatch.adapter import current
from stallwatch.tracking.tree import path_of
from stallwatch_crewai import StallwatchStepCallback
from support.model_server import Say, Silence


def path(key):
    """As a tool: where it runs."""
    return "/".join(path_of(step)) if (step := current()) else "unwatched"


def test_every_seam_is_found():
    stallwatch_crewai.seams.probe()
    assert set(stallwatch_crewai.seams.found.values()) == {True}


@pytest.mark.parametrize("on", ["crew", "agent"])
@pytest.mark.parametrize("kickoff", ["kickoff", "akickoff", "kickoff_for_each"])
@pytest.mark.parametrize("way", ["callback", "watch"])
def test_a_mark_on_the_crew_or_on_one_agent_watches_the_crew(watch, way, kickoff, on):
    crew = crew_of(None, agent_of(saying("a"), "First"), clerk(path))
    subject = crew if on == "crew" else crew.agents[0]
    if way == "watch":
        assert stallwatch_crewai.watch(subject, watch()) is subject
    else:
        subject.step_callback = StallwatchStepCallback(watch())
    assert KICKOFFS[kickoff](crew).raw == "crew/Clerk/task 2/fetch"


def test_a_task_that_is_run_by_itself_is_watched_through_its_agent(watch):
    agent = stallwatch_crewai.watch(clerk(path), watch())
    assert task_of(agent, name="count").execute_sync().raw == "count/fetch"
    assert agent.execute_task(task_of(agent)) == "Clerk/fetch"


@pytest.mark.parametrize("on", ["crew", "agent"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_chained_callback_sees_what_it_would_alone(watch, on, is_async):
    def steps_seen(wrap):
        seen = []

        def note(step):
            seen.append(type(step).__name__)

        async def anote(step):
            note(step)

        given = {"step_callback": wrap(anote if is_async else note)}
        agent = clerk(str, native=False, **(given if on == "agent" else {}))
        crew_of(None, agent, **(given if on == "crew" else {})).kickoff()
        return seen

    with pytest.warns(UserWarning, match="callbacks? cannot be .*checkpoint"):
        chained = steps_seen(lambda own: StallwatchStepCallback(watch(), then=own))
    assert chained == steps_seen(lambda own: own) != []


def test_an_agent_takes_nothing_from_a_watched_crew_into_the_next(watch):
    agent = clerk(path)
    assert crew_of(watch(), agent).kickoff().raw != "unwatched"
    assert agent.step_callback is None
    assert crew_of(None, agent).kickoff().raw == "unwatched"


def test_the_callback_raises_no_warning_and_can_be_copied(watch):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*checkpoint")
        crew = crew_of(watch(), clerk(str))
        assert crew.copy().step_callback is copy.deepcopy(crew.step_callback)


@pytest.mark.parametrize(
    ("subject", "advice"),
    [
        (Flow, "pass an instance"),
        (type("Project", (), {"crew": lambda self: None})(), r"result of its crew\(\)"),
        ("crew", "Flow, Crew or Agent, got str"),
    ],
)
def test_what_cannot_be_watched_is_refused(subject, advice):
    with pytest.raises(TypeError, match=advice):
        stallwatch_crewai.watch(subject)


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"watchdog": print}, "as then="), ({"watchdog": 5}, "got int"), ({"then": 5}, "then:")],
)
def test_a_wrong_argument_is_named(options, advice):
    with pytest.raises(TypeError, match=advice):
        StallwatchStepCallback(**options)


@pytest.mark.faults
def test_a_run_id_function_that_raises_costs_only_the_id(watch):
    callback = StallwatchStepCallback(watch(), run_id=lambda inputs: inputs["absent"])
    assert crew_of(None, clerk(path), step_callback=callback).kickoff().raw.startswith("crew/")


def test_no_input_or_description_gets_into_an_incident(watch):
    watchdog = watch(budgets={"fetch": 0.3}, on_stall="abort")
    agent = clerk(Flaky(hangs=2), role="{client} Clerk\n")
    crew = crew_of(watchdog, task_of(agent, "Look into {client} and the marlin."))
    for kickoff in (crew.kickoff, lambda inputs: crew.kickoff_for_each([inputs])):
        with pytest.raises(StallError) as raised:
            kickoff({"client": "swordfish"})
        incident = raised.value.incident
        assert incident.culprits[0].path == ["crew", "{client} Clerk", "task 1", "fetch"]
        assert "swordfish" not in incident.to_json()
        assert "marlin" not in incident.to_json()


@pytest.mark.parametrize("way", ["kickoff", "from_checkpoint"])
def test_an_aborted_crew_resumes_from_its_checkpoint_watched(
    watch, model, tmp_path, caplog, monkeypatch, way
):
    def emit_and_wait(source, event):
        """Or the checkpoint is written on another thread while the next task changes the crew."""
        future = type(crewai_event_bus).emit(crewai_event_bus, source, event)
        if future and event.type == "task_completed":
            future.result(120)
        return future

    monkeypatch.setitem(vars(crewai_event_bus), "emit", emit_and_wait)
    model.play(Say("first"), Silence(), Silence(), Say("second"))
    llm = LLM(model="openai/gpt-4o-mini", base_url=model.url, api_key="none")
    watchdog = watch(budgets={"{client} Critic": 2}, on_stall="abort")
    agents = [agent_of(llm, "Writer"), agent_of(llm, "{client} Critic")]
    crew = crew_of(watchdog, *agents, checkpoint=CheckpointConfig(location=str(tmp_path / "saved")))
    with pytest.raises(StallError):
        crew.kickoff({"client": "swordfish"})
    assert "checkpoint failed" not in caplog.text
    [file] = (tmp_path / "saved").rglob("*.json")
    saved = CheckpointConfig(restore_from=file, location=str(tmp_path / "later"))

    def resume():
        if way == "kickoff":
            return crew.kickoff(from_checkpoint=saved)
        return stallwatch_crewai.watch(Crew.from_checkpoint(saved), watchdog).kickoff()

    with pytest.raises(StallError) as raised:
        resume()
    assert raised.value.incident.culprits[0].path[1:3] == ["{client} Critic", "task 2"]
    assert [output.raw for output in resume().tasks_output] == ["first", "second"]
