"""Classic AutoGen and Agent Framework. Run these with the Python of an environment that has one.

The model is the real OpenAI client. Its server is a process of its own, which isn't counted.
"""

import asyncio
import contextlib
import multiprocessing
import os
from importlib.util import find_spec

from harness import compared, figures

CALLS = 10


def compared_with(framework):
    if find_spec(framework):
        return compared("bare", "stallwatch")
    return lambda case: figures(lambda: [f"skipped: {framework} is not installed"])


def attached(variant, target):
    if variant == "bare":
        return target
    from stallwatch import Watchdog
    from stallwatch_autogen import watch

    return watch(target, Watchdog())


def serve(pipe):
    from support.model_server import Call, ModelServer, Say

    def script(request):
        done = sum(message["role"] == "tool" for message in request["messages"])
        if request.get("tools") and done < CALLS:
            return Call("read", page=done)
        return Say(" ".join(f"word{number}" for number in range(1000)))

    with ModelServer(script) as server:
        pipe.send(server.url)
        with contextlib.suppress(EOFError):
            pipe.recv()


@contextlib.contextmanager
def model_url():
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=[theirs])
    server.start()
    with ours:
        yield ours.recv()
    server.join()


def read(page: int) -> str:
    """Read a page."""
    return " ".join(f"fact{page}x{number} is {page * number}" for number in range(50))


@compared_with("autogen")
def classic_chat(variant):
    """Two agents: ten model calls that each ask for a tool, and an answer."""
    import autogen

    with model_url() as url:
        entry = {"model": "gpt-4o-mini", "api_key": "none", "base_url": url}
        config = {"config_list": [entry], "cache_seed": None}
        clerk = autogen.ConversableAgent("clerk", llm_config=config, human_input_mode="NEVER")
        user = autogen.ConversableAgent(
            "user", human_input_mode="NEVER", is_termination_msg=lambda m: not m.get("tool_calls")
        )
        autogen.register_function(read, caller=clerk, executor=user, description="Read a page.")
        attached(variant, user)
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)  # a silent chat still prints each tool call
        yield lambda: user.initiate_chat(clerk, message="Go.", silent=True)


def framework_agent(variant, url, tools):
    from agent_framework import Agent
    from agent_framework.openai import OpenAIChatCompletionClient

    client = OpenAIChatCompletionClient(model="gpt-4o-mini", api_key="none", base_url=url)
    return attached(variant, Agent(client, "Help.", name="clerk", tools=tools))


@compared_with("agent_framework")
def framework_tools(variant):
    """Ten model calls that each ask for a tool, and an answer."""
    with model_url() as url, asyncio.Runner() as runner:
        agent = framework_agent(variant, url, [read])
        yield lambda: runner.run(agent.run("Go."))


@compared_with("agent_framework")
def framework_tokens(variant):
    """One streamed reply of 1,000 words."""
    with model_url() as url, asyncio.Runner() as runner:
        agent = framework_agent(variant, url, [])
        yield lambda: runner.run(agent.run("Go.", stream=True).get_final_response())


@compared_with("agent_framework")
def framework_workflow(variant):
    """500 supersteps of two executors that do nothing."""
    from agent_framework import FunctionExecutor, WorkflowBuilder, WorkflowContext

    async def count(number: int, ctx: WorkflowContext[int]) -> None:
        if number < 500:
            await ctx.send_message(number + 1)

    one, other = FunctionExecutor(count, id="one"), FunctionExecutor(count, id="other")
    builder = WorkflowBuilder(start_executor=one, max_iterations=1000)
    workflow = attached(variant, builder.add_edge(one, other).add_edge(other, one).build())
    with asyncio.Runner() as runner:
        yield lambda: runner.run(workflow.run(1))
