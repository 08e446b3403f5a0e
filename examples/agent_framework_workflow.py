"""An Agent Framework workflow in which one of three reviewers hangs once. Only that one runs again.

It needs no key and no network: `python examples/agent_framework_workflow.py`
"""

import asyncio

from agent_framework import FunctionExecutor, WorkflowBuilder, WorkflowContext, executor

from stallwatch import Watchdog
from stallwatch_autogen import watch

started = []


@executor
async def split(change: str, ctx: WorkflowContext[str]) -> None:
    await ctx.send_message(change)


def reviewer(name):
    async def review(change: str, ctx: WorkflowContext[str]) -> None:
        started.append(name)
        if name == "billing" and started.count(name) == 1:
            await asyncio.Event().wait()  # a service that never answers the first request
        await ctx.send_message(f"{name}: fine")

    return FunctionExecutor(review, id=name)


@executor
async def report(reviews: list[str], ctx: WorkflowContext[None, str]) -> None:
    await ctx.yield_output(", ".join(reviews))


async def main():
    reviewers = [reviewer(name) for name in ("api", "billing", "web")]
    builder = WorkflowBuilder(start_executor=split, name="review")
    builder.add_fan_out_edges(split, reviewers).add_fan_in_edges(reviewers, report)

    workflow = watch(builder.build(), Watchdog(stall_after=2, on_stall="retry"))
    print(*(await workflow.run("Rename a column.")).get_outputs())


asyncio.run(main())
