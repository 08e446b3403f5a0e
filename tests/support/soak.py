"""Randomised programs on the three frameworks, run side by side, with or without hangs."""

import asyncio
import operator
import queue
import random
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Annotated, TypedDict

import autogen_core as core
import crewai
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.models import CreateResult, ModelInfo, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient
from crewai.flow.flow import Flow, listen, or_, router, start
from crewai.tools import tool
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

import stallwatch_autogen
import stallwatch_crewai
from stallwatch import StallError
from stallwatch.adapter import current
from support import Watched, graphs

SHAPES, NOTE = 1000, "[stallwatch]"
CONTENDED = threading.Lock()
POOL_SIZE, CONNECTIONS = 1000, queue.Queue()
for number in range(POOL_SIZE):
    CONNECTIONS.put(number)


def silent_socket():
    near, far = socket.socketpair()
    with near, far:
        near.recv(1)


HANGS = [
    lambda: threading.Event().wait(),
    lambda: queue.Queue().get(),
    lambda: Future().result(),
    lambda: time.sleep(3600),
    silent_socket,
]
ASYNC_HANGS = [
    lambda: asyncio.Event().wait(),
    lambda: asyncio.sleep(3600),
    lambda: asyncio.get_running_loop().create_future(),
    lambda: asyncio.to_thread(silent_socket),
]


class Job:
    """One program's dice and work. If it is to hang, one piece of the work hangs once.

    Each piece has an effect, and holds a lock and a pooled connection meanwhile. In a program with
    a model, the hang may be in the model's call before that piece instead.
    """

    def __init__(self, shape, watchdog=None, hang=False):
        self.dice, self.watchdog = random.Random(shape), watchdog
        self.size = self.dice.randint(2, 5)
        self.stuck_piece = self.dice.randrange(self.size) + (0 if hang else 99)
        self.style, self.model_may_hang = self.dice.randrange(60), self.dice.random() < 0.4
        self.stuck_run = self.stuck_in = None
        self.effects, self.locks = [], [threading.Lock() for _ in range(self.size)]

    def _hangs(self, piece, where):
        if piece == self.stuck_piece and self.stuck_run is None:
            self.stuck_run, self.stuck_in = current().run.id, where
            return True
        return False

    @contextmanager
    def _doing(self, piece):
        connection = CONNECTIONS.get()
        try:
            with self.locks[piece]:
                self.effects.append(piece)
                yield
        except Exception:  # as many pools do, it cleans up after ordinary errors only
            CONNECTIONS.put(connection)
            raise
        CONNECTIONS.put(connection)

    def think(self, piece):
        if self.model_may_hang and self._hangs(piece, "model"):
            HANGS[self.style % len(HANGS)]()

    def work(self, piece, where="node"):
        with self._doing(piece):
            if self._hangs(piece, where):
                HANGS[self.style % len(HANGS)]()
            with CONTENDED:
                total = sum(range(100 * piece))
            time.sleep(self.style % 3 * 0.002)
        return total

    async def async_work(self, piece):
        with self._doing(piece):
            if self._hangs(piece, "node"):
                await ASYNC_HANGS[self.style % len(ASYNC_HANGS)]()
            await asyncio.sleep(self.style % 3 * 0.002)
        return sum(range(100 * piece))


class Totals(TypedDict):
    totals: Annotated[list, operator.add]


def graph_program(job):
    mode, fans_out, nests = job.dice.choice(graphs.MODES), *(job.dice.random() < 0.5 for _ in "ab")

    def node(state):
        return {"totals": [job.work(state.get("piece", len(state.get("totals", ()))))]}

    async def async_node(state):
        return {"totals": [await job.async_work(state.get("piece", len(state.get("totals", ()))))]}

    is_async = mode.startswith("a") and job.dice.random() < 0.7
    builder = StateGraph(Totals).add_node("work", async_node if is_async else node)
    if fans_out:
        builder.add_conditional_edges(
            START, lambda _: [Send("work", {"piece": n}) for n in range(job.size)]
        )
    else:
        builder.add_edge(START, "work")
        builder.add_conditional_edges(
            "work", lambda s: END if len(s["totals"]) == job.size else "work"
        )
    graph = graphs.line_of(Totals, ("inner", builder.compile())) if nests else builder.compile()
    return graphs.run(
        graph, {"totals": []}, graphs.config(job.watchdog) if job.watchdog else {}, mode
    )


def agent_program(job):
    def work(piece: int) -> int:
        """Does a piece of the work."""
        return job.work(piece, "tool")

    class Model(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, *args, **kwargs):
            job.think(done := sum(message.type == "tool" for message in messages))
            calls = [{"name": "work", "args": {"piece": done}, "id": str(done)}]
            reply = AIMessage("", tool_calls=calls) if done < job.size else AIMessage("done")
            return ChatResult(generations=[ChatGeneration(message=reply)])

    options, mode = (
        graphs.config(job.watchdog) if job.watchdog else {},
        job.dice.choice(graphs.MODES),
    )
    state = graphs.run(create_agent(Model(), [work]), {"messages": "go"}, options, mode)
    return [message.content for message in state["messages"]]


@dataclass
class Piece:
    number: int


def runtime_program(job):
    fans_out = job.dice.random() < 0.5

    class Worker(core.RoutedAgent):
        @core.rpc
        async def work(self, message: Piece, ctx: core.MessageContext) -> int:
            return await job.async_work(message.number)

    class Boss(core.RoutedAgent):
        @core.rpc
        async def plan(self, message: Piece, ctx: core.MessageContext) -> list:
            sends = (
                self.send_message(Piece(n), core.AgentId("worker", str(n))) for n in range(job.size)
            )
            return await asyncio.gather(*sends) if fans_out else [await send for send in sends]

    async def main():
        handlers = [stallwatch_autogen.StallwatchIntervention(job.watchdog)] if job.watchdog else []
        runtime = core.SingleThreadedAgentRuntime(intervention_handlers=handlers)
        await Worker.register(runtime, "worker", lambda: Worker("Works"))
        await Boss.register(runtime, "boss", lambda: Boss("Plans"))
        runtime.start()
        result = await runtime.send_message(Piece(0), core.AgentId("boss", "default"))
        await runtime.stop_when_idle()
        return result

    return asyncio.run(main())


def team_program(job):
    def work(piece: int) -> int:
        """Does a piece of the work."""
        return job.work(piece, "tool")

    def agent(piece):
        call = core.FunctionCall(str(piece), f'{{"piece": {piece}}}', "work")
        reply = CreateResult(
            finish_reason="function_calls", content=[call], usage=RequestUsage(0, 0), cached=False
        )
        info = ModelInfo(
            vision=False,
            function_calling=True,
            json_output=False,
            family="unknown",
            structured_output=False,
        )
        return AssistantAgent(
            f"agent{piece}", ReplayChatCompletionClient([reply], info), tools=[work]
        )

    team = RoundRobinGroupChat([agent(piece) for piece in range(job.size)], max_turns=job.size)
    if job.watchdog:
        stallwatch_autogen.watch(team, job.watchdog)
    return [message.to_text() for message in asyncio.run(team.run(task="go")).messages]


def crew_program(job):
    @tool
    def work(piece: int) -> str:
        """Does a piece of the work."""
        return f"total={job.work(piece, 'tool')}"

    class Model(crewai.BaseLLM):
        def call(self, messages, *args, **kwargs):
            told = str(messages).count("Observation: [stallwatch]")
            job.think(done := str(messages).count("Observation: total=") + told)
            if done < job.size:
                return f'Thought: next\nAction: work\nAction Input: {{"piece": {done}}}'
            return f"Final Answer: {done}{NOTE * told}"

    agent = crewai.Agent(role="Worker", goal="g", backstory="b", llm=Model(model="m"), tools=[work])
    task = crewai.Task(description="d", expected_output="e", agent=agent)
    callback = stallwatch_crewai.StallwatchStepCallback(job.watchdog) if job.watchdog else None
    return crewai.Crew(agents=[agent], tasks=[task], step_callback=callback).kickoff().raw


def flow_program(job):
    class Pieces(Flow):
        @start()
        def begin(self):
            self.state["totals"] = []

        @listen(or_(begin, "more"))
        def work(self):
            self.state["totals"].append(job.work(len(self.state["totals"])))

        @router(work)
        def check(self):
            return "more" if len(self.state["totals"]) < job.size else "done"

    flow = Pieces(suppress_flow_events=True)
    (stallwatch_crewai.watch(flow, job.watchdog) if job.watchdog else flow).kickoff()
    return list(flow.state["totals"])


PROGRAMS = [
    *[graph_program] * 3,
    *[agent_program] * 2,
    *[runtime_program] * 2,
    *[team_program] * 2,
    crew_program,
    flow_program,
]


def play(shape, watchdog=None, hang=False):
    job = Job(shape, watchdog, hang)
    try:
        return PROGRAMS[shape % len(PROGRAMS)](job), job
    except StallError as error:
        return error, job


@cache
def unwatched(shape):
    return play(shape)[0]


def is_right(result, job, healthy_result, policy):
    """Whether a program has ended as its policy promises, and has had each effect that often."""
    pieces, effects = list(range(job.size)), sorted(job.effects)
    if any(lock.locked() for lock in job.locks):
        return False
    if job.stuck_in in (None, "model"):
        return result == healthy_result and effects == pieces
    if policy == "retry":
        return result == healthy_result and effects == sorted([*pieces, job.stuck_piece])
    if job.stuck_in == "tool":
        return NOTE in str(result) and not isinstance(result, StallError) and effects == pieces
    return isinstance(result, StallError) and len(set(effects)) == len(effects)


def soak(
    healthy, hangs, *, seed, stall_after, threads, on_stall="recover", kind=Watched, **options
):
    """Returns what went wrong, as lines."""
    dice = random.Random(seed)
    plan = [(dice.randrange(SHAPES), number < hangs) for number in range(healthy + hangs)]
    dice.shuffle(plan)
    expected = {shape: unwatched(shape) for shape, _ in plan}
    with (
        kind(stall_after=stall_after, on_stall=on_stall, **options) as watchdog,
        ThreadPoolExecutor(threads) as pool,
    ):
        jobs = [pool.submit(play, shape, watchdog, hang) for shape, hang in plan]
        wrong, stuck = [], []
        for (shape, hang), future in zip(plan, jobs, strict=True):
            if error := future.exception():
                wrong.append(f"shape {shape} raised {error!r}")
                continue
            result, job = future.result()
            stuck += [job.stuck_run] * hang
            if not is_right(result, job, expected[shape], on_stall):
                wrong.append(f"shape {shape} gave {result!r} after the effects {job.effects}")
        for status in ("open", "resolved"):
            reported = [incident.run_id for incident in watchdog.having(status)]
            if sorted(reported) != sorted(stuck):
                wrong.append(f"{len(stuck)} hangs, but {len(reported)} incidents were {status}")
        wrong += [f"false alarm: {each}" for each in watchdog.opened if each.run_id not in stuck]
        wrong += [f"escalated: {each}" for each in watchdog.having("escalated")]
        if lost := POOL_SIZE - CONNECTIONS.qsize():
            wrong.append(f"{lost} pooled connections were lost")
        wrong += ["the shared lock was left held"] * CONTENDED.locked()
        return wrong + [f"left open: {run}" for run in watchdog.engine.runs]
