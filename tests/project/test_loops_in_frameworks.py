"""One agent with one tool on each framework, through the real SDK: loops, notes and caps."""

import asyncio
import itertools
import json
import uuid

import pytest

from stallwatch import StallError
from support import line_with
from support.model_server import Call, Say

NAME = "gpt-4o-mini"


def search(query: str) -> str:  # the tool
    """Search the web."""
    return json.dumps({"results": [], "request_id": str(uuid.uuid4())})


def read(page: int) -> str:
    """Read a page."""
    return f"This is page {page}."


def langgraph(dog, url, tool, stream=False):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from stallwatch_langgraph import StallwatchCallback

    llm = ChatOpenAI(model=NAME, base_url=url, api_key="none", streaming=stream, stream_usage=True)
    config = {"callbacks": [StallwatchCallback(dog)]}
    messages = create_agent(llm, [tool]).invoke({"messages": "Go."}, config)["messages"]
    assert "[stallwatch]" not in str(messages)
    return messages[-1].content


def crewai(dog, url, tool, stream=False):
    from crewai import LLM, Agent, Crew, Task, tools

    from stallwatch_crewai import watch

    llm = LLM(model=f"openai/{NAME}", base_url=url, api_key="none", stream=stream)
    agent = Agent(
        role="clerk", goal="g", backstory="b", llm=llm, tools=[tools.tool(tool)], max_iter=1000
    )
    task = Task(description="Go.", expected_output="An answer", agent=agent)
    return watch(Crew(agents=[agent], tasks=[task], cache=False), dog).kickoff().raw


def autogen(dog, url, tool, stream=False):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    from stallwatch_autogen import watch

    async def run():
        client = OpenAIChatCompletionClient(model=NAME, base_url=url, api_key="none")
        agent = AssistantAgent(
            "clerk", client, tools=[tool], max_tool_iterations=1000, model_client_stream=stream
        )
        try:
            return (await watch(agent, dog).run(task="Go.")).messages[-1].content
        finally:
            await client.close()

    return asyncio.run(run())


every_framework = pytest.mark.parametrize("agent", [langgraph, crewai, autogen])


def is_told(request):
    return "[stallwatch]" in json.dumps(request["messages"])


@every_framework
def test_a_loop_is_reported_with_its_tools_line_and_its_cost(watch, model, agent):
    model.script = lambda request: Call("search", query="tides")
    with pytest.raises(StallError, match="keeps calling search") as stopped:
        agent(watch(on_stall="abort"), model.url, search)
    incident = stopped.value.incident
    assert incident.culprits[0].where.endswith(line_with("the tool", __file__))
    assert " model calls, " in incident.summary
    assert incident.summary.endswith(" tokens)")
    assert not any(map(is_told, model.requests))


@every_framework
@pytest.mark.parametrize("stream", [False, True])
def test_the_model_is_told_beside_a_tools_result_and_nobody_is_paged(watch, model, agent, stream):
    dog = watch(on_stall="recover")
    model.script = lambda r: Say("I give up.") if is_told(r) else Call("search", query="tides")
    assert agent(dog, model.url, search, stream) == "I give up."
    *_, before, told = (request["messages"] for request in model.requests)
    added = len(told) - len(before)
    assert [each["role"] for each in told[-added:]] == [each["role"] for each in before[-added:]]
    assert told[: len(before)] == before
    [incident] = dog.opened
    assert incident.actions == ["told the model that it repeats search"]
    assert all(each.priority < 8 for each in dog.events)


@every_framework
def test_a_model_that_ignores_its_note_is_stopped(watch, model, agent):
    dog = watch(on_stall="recover")
    model.script = lambda request: Call("search", query="tides")
    with pytest.raises(StallError, match="Livelock"):
        agent(dog, model.url, search)
    assert any(map(is_told, model.requests))
    assert len(dog.opened) == 1
    assert any(each.priority >= 8 for each in dog.events)


def test_a_graph_that_counts_its_runs_of_one_agent_is_no_loop(watch, model):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.graph import END, START, StateGraph

    from stallwatch_langgraph import StallwatchCallback

    model.script = lambda r: Say("None.") if len(r["messages"]) > 1 else Call("search", query="q")
    agent = create_agent(ChatOpenAI(model=NAME, base_url=model.url, api_key="none"), [search])
    graph = StateGraph(int).add_node(
        "sample", lambda n: agent.invoke({"messages": "Go."}) and n + 1
    )
    graph.add_edge(START, "sample").add_conditional_edges(
        "sample", lambda n: "sample" if n < 12 else END
    )
    dog = watch(on_stall="abort")
    assert graph.compile().invoke(0, {"callbacks": [StallwatchCallback(dog)]}) == 12
    assert not dog.opened


def with_usage(reply):
    """As OpenAI does, a stream reports its usage in a last chunk that has no choices."""

    def send(exchange):
        if not exchange.body.get("stream"):
            return reply(exchange)
        call = {"index": 0, "id": uuid.uuid4().hex, "type": "function"}
        [(name, arguments)] = reply.calls
        call["function"] = {"name": name, "arguments": json.dumps(arguments)}
        exchange.start_stream()
        exchange.send_delta({"role": "assistant", "tool_calls": [call]})
        exchange.send_delta({}, "tool_calls")
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        last = {**exchange.completion("chat.completion.chunk"), "choices": [], "usage": usage}
        return exchange.wfile.write(f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n".encode())

    return send


def bare_sdk(dog, url, tool, stream):
    from openai import OpenAI

    with OpenAI(base_url=url, api_key="none") as client, dog.run("bare"):
        for _ in range(6):
            list(client.chat.completions.create(model=NAME, messages=[], stream=stream))
    return "Done."


@pytest.mark.parametrize("agent", [langgraph, crewai, autogen, bare_sdk])
@pytest.mark.parametrize("stream", [False, True])
def test_tokens_are_counted_once_as_they_are_reported(watch, model, agent, stream):
    def crawl(cap):
        dog, pages = watch(caps={"tokens": cap}), [Call("read", page=n) for n in range(5)]
        model.play(*map(with_usage, pages), Say("Done."))
        assert agent(dog, model.url, read, stream) == "Done."
        return [incident.kind for incident in dog.opened]

    used = 10 if stream else 12  # a plain `Say` reports nothing in a stream
    assert (crawl(used), crawl(used - 1)) == ([], ["runaway"])


@every_framework
@pytest.mark.parametrize("cap", ["model_calls", "tool_calls"])
def test_a_cap_ends_a_run_that_is_always_new(watch, model, agent, cap):
    pages = itertools.count()
    model.script = lambda request: Call("read", page=next(pages))
    with pytest.raises(StallError, match=f"its cap of 8 {cap.replace('_', ' ')}") as stopped:
        agent(watch(caps={cap: 8}, on_stall="recover"), model.url, read)
    assert {each.path[-1] for each in stopped.value.incident.culprits} == {"read", NAME}
