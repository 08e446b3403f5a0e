"""Agents and workflows of Microsoft Agent Framework on the scripted model server."""

from agent_framework import Agent, FunctionExecutor, WorkflowBuilder, WorkflowContext
from agent_framework.openai import OpenAIChatCompletionClient


def agent(model, *tools, name="clerk", **options):
    client = OpenAIChatCompletionClient(model="gpt-4o-mini", api_key="none", base_url=model.url)
    client.function_invocation_configuration["max_iterations"] = 1000
    return Agent(client, "Help.", name=name, tools=list(tools), **options)


def node(name, work=None):
    """An executor that sends on what `work` makes of its message, unless that is None."""

    async def handle(message: str, ctx: WorkflowContext[str, str]) -> None:
        if (result := await work(message, ctx) if work else name) is not None:
            await ctx.send_message(result)

    return FunctionExecutor(handle, id=name)


def fan(*branches):
    """A builder of split → each of the branches → join."""

    async def join(messages: list[str], ctx: WorkflowContext[None, list]) -> None:
        await ctx.yield_output(messages)

    builder = WorkflowBuilder(start_executor=(split := node("split")))
    builder.add_fan_out_edges(split, branches)
    return builder.add_fan_in_edges(branches, FunctionExecutor(join, id="join"))


async def finish(target, stream, *arguments, **options):
    """The final result of an agent's or a workflow's run."""
    if not stream:
        return await target.run(*arguments, **options)
    updates = target.run(*arguments, stream=True, **options)
    async for _ in updates:
        pass
    return await updates.get_final_response()
