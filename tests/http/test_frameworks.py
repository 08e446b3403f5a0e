"""The limits reach the clients that each framework builds, and outlast its retries."""

import asyncio
import operator
from functools import partial
from typing import Annotated, TypedDict

import pytest

from stallwatch import HttpLimits
from support import http_server as does
from support.http_clients import in_thread

pytestmark = pytest.mark.usefixtures("quick_backoff")

MODEL = "gpt-4o-mini"


class State(TypedDict):
    said: Annotated[list, operator.add]


def chat_model(server):
    chat = pytest.importorskip("langchain_openai")
    return chat.ChatOpenAI(model=MODEL, base_url=server.url, api_key="none")


def run_graph(watchdog, nodes, *, awaited=False, **options):
    from langgraph.graph import START, StateGraph

    from stallwatch_langgraph import StallwatchCallback

    builder = StateGraph(State)
    for number, node in enumerate(nodes):
        builder.add_node(f"agent{number}", node, **options).add_edge(START, f"agent{number}")
    graph = builder.compile()
    config = {"callbacks": [StallwatchCallback(watchdog)], "max_concurrency": len(nodes)}
    if awaited:
        return asyncio.run(graph.ainvoke({"said": []}, config))["said"]
    return graph.invoke({"said": []}, config)["said"]


def langgraph_agents(watchdog, server, count):
    llm = chat_model(server)

    def agent(state):
        try:
            return {"said": [llm.invoke("Hello").content]}
        except Exception as error:
            return {"said": [error]}

    return run_graph(watchdog, [agent] * count)


def autogen_agents(watchdog, server, count):
    models = pytest.importorskip("autogen_ext.models.openai")
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.teams import RoundRobinGroupChat

    from stallwatch_autogen import watch

    async def main():
        client = models.OpenAIChatCompletionClient(model=MODEL, base_url=server.url, api_key="none")
        agents = [AssistantAgent(f"agent{number}", client) for number in range(count)]
        teams = [watch(RoundRobinGroupChat([agent], max_turns=1), watchdog) for agent in agents]
        runs = [team.run(task="Hello") for team in teams]
        said = await asyncio.gather(*runs, return_exceptions=True)
        await client.close()
        return said

    return asyncio.run(main())


def crewai_agents(watchdog, server, count):
    crewai = pytest.importorskip("crewai")
    from stallwatch_crewai import StallwatchStepCallback

    def crew():
        llm = crewai.LLM(model=MODEL, base_url=server.url, api_key="none")
        agent = crewai.Agent(role="greeter", goal="Greet", backstory="Polite", llm=llm)
        task = crewai.Task(description="Say hello", expected_output="A greeting", agent=agent)
        callback = StallwatchStepCallback(watchdog)
        return crewai.Crew(agents=[agent], tasks=[task], step_callback=callback)

    kickoffs = [in_thread(each.kickoff) for each in [crew() for _ in range(count)]]
    return [kickoff.exception(90) or kickoff.result() for kickoff in kickoffs]


@pytest.fixture(params=[langgraph_agents, autogen_agents, crewai_agents])
def agents(request):
    return request.param


@pytest.mark.parametrize(
    ("reply", "said"),
    [(does.refuse(500), "says no"), (does.refuse(429), "says no"), (does.silence, "first_byte")],
    ids=["500", "429", "silence"],
)
def test_attempts_is_the_total_under_each_framework(
    watch, server, agents, reply, said, monkeypatch
):
    if agents is crewai_agents:
        retry = pytest.importorskip("crewai.llms.retry")
        monkeypatch.setattr(retry, "get_retry_delay_seconds", lambda **_: 0.01)
    server.play(reply)
    watchdog = watch(http=HttpLimits(first_byte=0.7, attempts=2))
    [error] = agents(watchdog, server, 1)
    assert said in str(error)
    assert (len(server.requests), watchdog.opened) == (2, [])


def test_eight_agents_on_keep_alives_all_return_and_open_the_breaker(watch, server, agents):
    server.play(does.dripped_spaces)
    watchdog = watch(http=HttpLimits(first_byte=1, attempts=2, breaker_failures=8))
    errors = agents(watchdog, server, 8)
    assert ["first_byte" in str(error) for error in errors] == [True] * 8
    sent = len(server.requests)
    [error] = agents(watchdog, server, 1)
    assert "circuit breaker" in str(error)
    assert 8 <= sent == len(server.requests) <= 16
    assert [incident.kind for incident in watchdog.opened] == ["breaker"]


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("retrier", ["node", "runnable", "node around the SDK"])
def test_langgraphs_retries_add_no_request(watch, server, retrier, awaited):
    llm, options = chat_model(server), {}
    from langgraph.types import RetryPolicy

    if retrier == "runnable":
        llm = llm.with_retry(wait_exponential_jitter=False)
    else:
        options["retry_policy"] = RetryPolicy(initial_interval=0.01, jitter=False)
    if retrier == "node around the SDK":
        ask = partial(
            (llm.async_client if awaited else llm.client).create, model=MODEL, messages=[]
        )
    else:
        ask = partial(llm.ainvoke if awaited else llm.invoke, "Hello")

    async def anode(state):
        await ask()

    server.play(does.refuse(500))
    node = anode if awaited else lambda state: ask()
    with pytest.raises(Exception, match="says no"):
        run_graph(watch(http=HttpLimits(attempts=2)), [node], awaited=awaited, **options)
    assert len(server.requests) == 2


@pytest.mark.parametrize("awaited", [False, True])
def test_a_nodes_own_second_try_is_a_new_call(watch, server, awaited):
    llm = chat_model(server)

    def node(state):
        try:
            llm.invoke("Hello")
        except Exception:
            return {"said": [llm.invoke("Hello").content]}

    async def anode(state):
        try:
            await llm.ainvoke("Hello")
        except Exception:
            return {"said": [(await llm.ainvoke("Hello")).content]}

    server.play(does.refuse(500), does.say("fine"))
    watchdog = watch(http=HttpLimits(attempts=1))
    assert run_graph(watchdog, [anode if awaited else node], awaited=awaited) == ["fine"]


def test_a_retry_policy_that_is_refused_for_ever_is_a_stall(watch, server):
    llm = chat_model(server)
    from langgraph.types import RetryPolicy

    server.play(does.refuse(429, retry_after_ms=50))
    policy = RetryPolicy(initial_interval=0.05, backoff_factor=1, jitter=False, max_attempts=10_000)
    watchdog = watch(stall_after=1.5, on_stall="abort")
    with pytest.raises(Exception, match="refused again and again"):
        run_graph(watchdog, [lambda state: llm.invoke("Hello")], retry_policy=policy)
    assert [incident.kind for incident in watchdog.opened] == ["stall"]
