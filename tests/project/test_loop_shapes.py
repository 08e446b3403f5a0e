"""Programs as people build them, each in a shape that loops or in one that only looks like it.

A program is a function of a `Stage`. Its model takes a second of the watchdog's clock for each
reply, and gives up after LAPS replies, so each program ends and is judged the same way every time.
"""

import asyncio
import itertools
import json
import random
import uuid

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import TextMentionTermination
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_ext.models.openai import OpenAIChatCompletionClient
from crewai import LLM, Agent, Crew, Task
from deepagents import create_deep_agent
from langchain.agents import create_agent, middleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_mcp_adapters.tools import load_mcp_tools
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command
from mcp.server.fastmcp import FastMCP
from mcp.shared.memory import create_connected_server_and_client_session
from pydantic import BaseModel

import stallwatch_autogen
import stallwatch_crewai
from stallwatch_langgraph import StallwatchCallback
from support.graphs import chat
from support.model_server import Call, Say

LAPS = 60
DONE = "That is all. TERMINATE"
THINGS = ["login", "billing", "search", "export", "upload", "profile", "cart", "invoice", "mail"]
THINGS += ["audit", "backup", "theme", "locale", "report", "import", "webhook"]
LOOPS, HEALTHY = {}, []


def loop(*says):
    """A program whose page must have these words in its summary."""
    return lambda program: LOOPS.setdefault(program, says)


class Stage:
    def __init__(self, dog, server):
        self.dog, self.server, self.dice = dog, server, random.Random(1)
        self.llm = chat(server)
        self.config = {"callbacks": [StallwatchCallback(dog)]}

    def script(self, **roles):
        """Each role's replies, as an iterable. A request is the role's whose name is in its first
        message, and else the first role's."""
        replies = {name: iter(each) for name, each in roles.items()}

        def answer(request):
            self.dog.look()
            self.dog.clock.now += 1
            first = str(request["messages"][0]["content"])
            role = next((name for name in roles if f"<{name}>" in first), next(iter(roles)))
            reply = next(replies[role], DONE) if len(self.server.requests) < LAPS else DONE
            return Say(reply) if isinstance(reply, str) else reply

        self.server.script = answer

    def new_id(self):
        return uuid.UUID(int=self.dice.getrandbits(128), version=4)

    def any_of(self, *choices):
        return (self.dice.choice(choices) for _ in itertools.count())

    def agent(self, *tools, **options):
        create_agent(self.llm, tools, **options).invoke(
            {"messages": "Get on with it."}, self.config
        )

    def team(self, make):
        async def run():
            client = OpenAIChatCompletionClient(
                model="gpt-4o-mini", base_url=self.server.url, api_key="none"
            )

            def member(name, **options):
                return AssistantAgent(name, client, system_message=f"<{name}>", **options)

            team = make(member, client, termination_condition=TextMentionTermination("TERMINATE"))
            try:
                await stallwatch_autogen.watch(team, self.dog).run(task="Get on with it.")
            finally:
                await client.close()

        asyncio.run(run())

    def crew(self):
        llm = LLM(model="openai/gpt-4o-mini", base_url=self.server.url, api_key="none")
        lead, analyst = (
            Agent(
                role=role,
                goal=f"<{role}>",
                backstory="b",
                llm=llm,
                max_iter=100,
                allow_delegation=role == "lead",
            )
            for role in ("lead", "analyst")
        )
        task = Task(description="Get on with it.", expected_output="A report", agent=lead)
        stallwatch_crewai.watch(Crew(agents=[lead, analyst], tasks=[task]), self.dog).kickoff()

    def handing_over(self, routes, back_to=None):
        """A swarm, or with `back_to` a supervisor, as LangGraph's manual builds them."""

        def handoff(to):
            @tool(f"transfer_to_{to}")
            def transfer(runtime: ToolRuntime) -> Command:
                """Hand over."""
                note = {"role": "tool", "content": f"Transferred to {to}"}
                messages = [
                    *runtime.state["messages"],
                    note | {"tool_call_id": runtime.tool_call_id},
                ]
                return Command(goto=to, graph=Command.PARENT, update={"messages": messages})

            return transfer

        graph = StateGraph(MessagesState).add_edge(START, next(iter(routes)))
        for name, others in routes.items():
            tools = [handoff(each) for each in others]
            graph.add_node(
                name, create_agent(self.llm, tools, system_prompt=f"<{name}>", name=name)
            )
            if back_to and name != back_to:
                graph.add_edge(name, back_to)
        graph.compile().invoke({"messages": "Get on with it."}, self.config)

    def over_mcp(self, function):
        async def run():
            server = FastMCP("shop", log_level="CRITICAL")
            server.add_tool(function)
            async with create_connected_server_and_client_session(server._mcp_server) as session:
                agent = create_agent(self.llm, await load_mcp_tools(session))
                await agent.ainvoke({"messages": "Get on with it."}, self.config)

        asyncio.run(run())

    def deep_agent(self):
        helper = {"name": "helper", "description": "Helps.", "system_prompt": "<helper>"}
        todos = middleware.TodoListMiddleware()
        agent = create_deep_agent(self.llm, middleware=[todos], subagents=[helper | {"tools": []}])
        agent.invoke({"messages": "Get on with it."}, self.config)


def forever(*replies):
    return itertools.cycle(replies)


def delegate(task):
    return Call(
        "delegate_work_to_coworker", task=task, context="For the audit.", coworker="analyst"
    )


def pytest_output(stage, failed):
    session, address = len(stage.server.requests), stage.dice.getrandbits(48)
    return (
        f"{'F' * failed}{'.' * (20 - failed)} [100%]\n"
        f"tmp_path = PosixPath('/tmp/pytest-of-ci/pytest-{session}/test_total0')\n"
        f"E  AssertionError: assert <Cart object at {address:#x}> is None\n"
        f"{failed} failed, {20 - failed} passed in {stage.dice.random():.2f}s"
    )


ASKS = ("Find the revenue of Acme", "Please find the Acme revenue", "Find Acme revenue again")
CANNOT = ("I cannot reach the ledger.", "Sorry, I cannot reach the ledger.")


@loop("supervisor", "billing")
def a_supervisor_keeps_choosing_a_worker_that_cannot_help(stage):
    stage.script(supervisor=forever(Call("transfer_to_billing")), billing=stage.any_of(*CANNOT))
    stage.handing_over({"supervisor": ["billing"], "billing": []}, back_to="supervisor")


@loop("sales", "support")
def a_swarm_hands_a_customer_back_and_forth(stage):
    stage.script(
        sales=forever(Call("transfer_to_support")), support=forever(Call("transfer_to_sales"))
    )
    stage.handing_over({"sales": ["support"], "support": ["sales"]})


@loop("task")
def a_deep_agent_rewords_one_task_for_its_helper(stage):
    asks = (Call("task", description=each, subagent_type="helper") for each in stage.any_of(*ASKS))
    stage.script(main=asks, helper=stage.any_of(*CANNOT))
    stage.deep_agent()


@loop("read_file", "edit_file")
def a_deep_agent_rereads_a_file_and_misquotes_it(stage):
    def replies():
        yield Call("write_file", file_path="/a.py", content="def total(cart):\n\treturn 0\n")
        for indent in itertools.cycle(["  ", "    ", "   "]):
            yield Call("read_file", file_path="/a.py")
            yield Call(
                "edit_file", file_path="/a.py", old_string=f"{indent}return 0", new_string=""
            )

    stage.script(main=replies())
    stage.deep_agent()


@loop("lead", "Delegate work to coworker")
def a_crews_lead_keeps_delegating_one_task(stage):
    stage.script(lead=map(delegate, stage.any_of(*ASKS)), analyst=stage.any_of(*CANNOT))
    stage.crew()


@loop("sales", "support")
def an_autogen_swarm_hands_back_and_forth(stage):
    stage.script(
        sales=forever(Call("transfer_to_support")), support=forever(Call("transfer_to_sales"))
    )
    stage.team(
        lambda member, _, **options: Swarm(
            [member("sales", handoffs=["support"]), member("support", handoffs=["sales"])],
            **options,
        )
    )


@loop("writer", "critic")
def a_critic_never_approves_a_draft_that_only_gets_a_new_number(stage):
    draft = "Our trams run every day from the harbour to the old town, and children ride for free."
    stage.script(
        writer=(f"Here is revision {n}: {draft}" for n in itertools.count(1)),
        critic=stage.any_of("Make it livelier.", "Please make it livelier.", "Make it livelier!"),
    )
    stage.team(
        lambda member, _, **options: RoundRobinGroupChat(
            [member("writer"), member("critic")], **options
        )
    )


@loop("planner")
def a_selector_keeps_choosing_an_agent_that_waits_for_the_others(stage):
    stage.script(selector=forever("planner"), planner=forever("I am waiting for the coder."))
    stage.team(
        lambda member, client, **options: SelectorGroupChat(
            [member("planner"), member("coder")], client, allow_repeated_speaker=True, **options
        )
    )


@loop("list_orders")
def an_mcp_server_gives_the_first_page_for_every_cursor(stage):
    cursors = ["start"]

    def list_orders(cursor: str) -> dict:
        cursors.append(uuid.UUID(int=stage.dice.getrandbits(128)).hex)
        return {"orders": [{"item": each} for each in THINGS[:5]], "next_cursor": cursors[-1]}

    stage.script(main=(Call("list_orders", cursor=cursors[-1]) for _ in itertools.count()))
    stage.over_mcp(list_orders)


@loop("search")
def an_offset_is_ignored_so_every_page_is_the_same(stage):
    def search(query: str, offset: int) -> str:
        """Search."""
        return json.dumps([{"title": f"All about {each}", "url": f"/{each}"} for each in THINGS])

    stage.script(main=(Call("search", query="help", offset=n) for n in itertools.count(0, 16)))
    stage.agent(search)


@loop("write_file", "run_tests")
def a_coder_writes_the_same_fix_and_gets_the_same_failure(stage):
    def write_file(path: str, text: str) -> str:
        """Write."""
        return f"Wrote {len(text)} bytes."

    def run_tests() -> str:
        """Test."""
        return pytest_output(stage, 2)

    stage.script(main=forever(Call("write_file", path="cart.py", text="x = 1"), Call("run_tests")))
    stage.agent(write_file, run_tests)


class Rating(BaseModel):
    stars: int


@loop("the same error")
def structured_output_never_validates(stage):
    replies = (Call("Rating", stars=each) for each in stage.any_of("five", "5 stars", "great"))
    stage.script(main=itertools.chain(itertools.islice(replies, 30), [Call("Rating", stars=5)]))
    stage.agent(response_format=ToolStrategy(Rating))


@loop("fetch", "the same error")
def a_tool_fails_behind_middleware_that_retries_it(stage):
    def fetch(url: str) -> str:
        """Fetch."""
        raise PermissionError("the key has been revoked")

    stage.script(main=forever(Call("fetch", url="/rates")))
    retry = middleware.ToolRetryMiddleware(initial_delay=0, jitter=False)
    stage.agent(fetch, middleware=[retry, middleware.TodoListMiddleware()])


@loop("write", "grade")
def a_grader_with_structured_output_fails_the_same_draft(stage):
    grader = stage.llm.with_structured_output(Rating, method="function_calling")
    stage.script(
        writer=itertools.repeat("Trams run daily.", 25),
        grader=itertools.chain([Call("Rating", stars=1)] * 25, [Call("Rating", stars=5)]),
    )

    def write(state):
        return {"draft": stage.llm.invoke("<writer> Write a slogan.").text}

    def grade(state):
        stars = grader.invoke(f"<grader> {state['draft']}").stars
        return Command(goto=END if stars == 5 else "write", update=state | {"stars": stars})

    graph = StateGraph(dict).add_sequence([write, grade]).add_edge(START, "write")
    graph.compile().invoke({}, stage.config)


@loop("send_email")
def an_agent_sends_one_mail_again_and_again(stage):
    def send_email(to: str, text: str) -> dict:
        """Send."""
        return {"id": str(stage.new_id())}

    stage.script(main=forever(Call("send_email", to="ann", text="Your order is on its way.")))
    stage.agent(send_email)


@HEALTHY.append
def a_supervisor_sends_each_item_to_one_worker(stage):
    stage.script(
        supervisor=[Call("transfer_to_billing")] * len(THINGS),
        billing=[f"I have settled {each}." for each in THINGS],
    )
    stage.handing_over({"supervisor": ["billing"], "billing": []}, back_to="supervisor")


@HEALTHY.append
def a_deep_agent_ticks_off_its_list(stage):
    def todos(done):
        states = ["completed"] * done + ["in_progress"] + ["pending"] * len(THINGS)
        items = zip(THINGS, states, strict=False)
        return [{"content": f"Think about {each}", "status": state} for each, state in items]

    stage.script(main=[Call("write_todos", todos=todos(n)) for n in range(len(THINGS))])
    stage.deep_agent()


@HEALTHY.append
def a_deep_agent_has_its_helper_check_each_module(stage):
    asks = (f"Check the {each} module" for each in THINGS)
    stage.script(
        main=[Call("task", description=each, subagent_type="helper") for each in asks],
        helper=forever(Call("ls", path="/"), "No problems found."),
    )
    stage.deep_agent()


@HEALTHY.append
def a_crews_lead_delegates_each_item(stage):
    stage.script(
        lead=[delegate(f"Check {each}") for each in THINGS], analyst=forever("It is fine.")
    )
    stage.crew()


@HEALTHY.append
def a_critic_approves_each_of_many_drafts(stage):
    stage.script(writer=[f"Try our {each}!" for each in THINGS], critic=forever("Approved. Next."))
    stage.team(
        lambda member, _, **options: RoundRobinGroupChat(
            [member("writer"), member("critic")], **options
        )
    )


@HEALTHY.append
def an_agent_walks_down_a_corridor_and_back(stage):
    place = [0]

    def move(direction: str) -> str:
        """Move."""
        place[0] += 1 if direction == "east" else -1
        return f"You see:\n{'#' * 17}\n#{'@'.rjust(place[0] + 1, '.'):.<15}#\n{'#' * 17}"

    stage.script(walker=[Call("move", direction=each) for each in ["east"] * 14 + ["west"] * 14])
    stage.team(
        lambda member, _, **options: RoundRobinGroupChat(
            [member("walker", tools=[move], max_tool_iterations=50)], **options
        )
    )


@HEALTHY.append
def an_mcp_server_gives_pages_of_records_that_differ_only_in_ids(stage):
    cursors = ["start"]

    def list_events(cursor: str) -> dict:
        cursors.append(stage.new_id().hex)
        event = {"type": "page_view", "source": "web", "country": "EE", "plan": "free"}
        return {
            "events": [{"id": str(stage.new_id()), **event} for _ in range(3)],
            "next": cursors[-1],
        }

    stage.script(main=(Call("list_events", cursor=cursors[-1]) for _ in range(20)))
    stage.over_mcp(list_events)


@HEALTHY.append
def a_lead_watches_cards_move_across_a_board(stage):
    reads = itertools.count()

    def show_board() -> str:
        """Show."""
        done = next(reads)
        return json.dumps({"open": THINGS[done:], "closed": THINGS[:done]})

    stage.script(main=[Call("show_board")] * len(THINGS))
    stage.agent(show_board)


@HEALTHY.append
def an_export_is_polled_in_german(stage):
    def export_abfragen(auftrag: str) -> str:
        """Fragt nach."""
        return "Der Export ist noch nicht fertig."

    stage.script(main=[Call("export_abfragen", auftrag="e1")] * 20)
    stage.agent(export_abfragen)


@HEALTHY.append
def a_coder_tries_new_fixes_for_one_failure(stage):
    def edit(path: str, old: str, new: str) -> str:
        """Edit."""
        return "Edited."

    def run_tests() -> str:
        """Test."""
        return pytest_output(stage, 1)

    fixes = ["a + b", "a - b", "b - a", "a * b", "b * a", "a / b", "b / a", "a % b", "b % a"]
    edits = (Call("edit", path="cart.py", old=a, new=b) for a, b in itertools.pairwise(fixes))
    stage.script(main=[each for edit in edits for each in (edit, Call("run_tests"))])
    stage.agent(edit, run_tests)


@HEALTHY.append
def each_item_of_a_batch_succeeds_at_its_last_retry(stage):
    tries = itertools.count(1)

    def fetch(url: str) -> str:
        """Fetch."""
        if next(tries) % 9:
            raise ValueError("the answer was cut short")
        return "ok"

    stage.script(main=[Call("fetch", url=each) for each in THINGS[:6]])
    retry = middleware.ToolRetryMiddleware(max_retries=8, initial_delay=0, jitter=False)
    stage.agent(fetch, middleware=[retry])


@HEALTHY.append
def a_graph_gives_many_documents_one_rating(stage):
    grader = stage.llm.with_structured_output(Rating, method="function_calling")
    stage.script(main=forever(Call("Rating", stars=5)))

    def grade(left):
        grader.invoke(f"Rate our {left[0]} page.")
        return left[1:]

    graph = StateGraph(list).add_node(grade).add_edge(START, "grade")
    graph.add_conditional_edges("grade", lambda left: "grade" if left else END)
    graph.compile().invoke(THINGS, stage.config)


@HEALTHY.append
def an_agent_starts_a_dozen_sandboxes(stage):
    def start_sandbox() -> dict:
        """Start."""
        return {"sandbox_id": str(stage.new_id()), "ready": True}

    stage.script(main=[Call("start_sandbox")] * 12)
    stage.agent(start_sandbox)


@HEALTHY.append
def an_agent_books_the_same_slot_on_each_day(stage):
    def is_free(start: str) -> str:
        """Look."""
        return f"The room is free at {start}. " + "It has a screen, a board and ten chairs. " * 12

    stage.script(main=[Call("is_free", start=f"2027-03-{n:02}T09:00") for n in range(1, 25)])
    stage.agent(is_free)


def names(programs):
    return [each.__name__ for each in programs]


@pytest.mark.parametrize("program", LOOPS, ids=names(LOOPS))
def test_a_loop_pages_once_and_says_who_and_where(simulate, model, program):
    dog = simulate()
    program(Stage(dog, model))
    [page] = [each for each in dog.opened if each.priority >= 8]
    assert page.kind == "livelock"
    assert all(word in page.summary for word in LOOPS[program]), page.summary
    assert "test_loop_shapes.py" in page.culprits[0].where


@pytest.mark.parametrize("program", HEALTHY, ids=names(HEALTHY))
def test_a_healthy_repeat_is_left_alone(simulate, model, program):
    dog = simulate()
    program(Stage(dog, model))
    dog.look()
    assert len(model.requests) > 6
    assert not [each.summary for each in dog.opened]
