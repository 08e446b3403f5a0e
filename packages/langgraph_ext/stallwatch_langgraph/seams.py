"""Every place in LangGraph and LangChain that is wrapped. A wrapper acts only in watched runs."""

from __future__ import annotations

from langgraph.errors import GraphBubbleUp

from stallwatch.adapter import Adapter, Pause, Tokens, inside
from stallwatch_langgraph import calls, conversations, graphs, nodes, values

seams = Adapter(
    "langgraph",
    package=__package__,
    versions={"langgraph": ">=1.0,<2"},
    control_flow=[GraphBubbleUp],  # handoffs and interrupts
    pass_through=[
        "langgraph.prebuilt.tool_node",
        "langchain.tools.tool_node",  # LangChain 1.0 has a copy of its own
        "langchain_core.tools.base",
        "langchain_core.runnables.config",
    ],
    tool_callers=[
        "langgraph.prebuilt.tool_node.ToolNode._run_one",
        "langchain.tools.tool_node._ToolNode._run_one",
    ],
    after_the_work={
        "node": [f"langgraph.graph._branch.BranchSpec.{n}" for n in ("_route", "_aroute")],
        "tool": [
            f"langchain_core.callbacks.manager.{a}CallbackManagerForToolRun.on_tool_end"
            for a in ("", "Async")
        ],
    },
)
attach, install = seams.attach, seams.install

_CHAT = "langchain_core.language_models.chat_models:BaseChatModel"
_RUNNABLE = "langchain_core.runnables.base:Runnable"
_SAVER = "langgraph.checkpoint.base:BaseCheckpointSaver*"
_STORE = "langgraph.store.base:BaseStore*"
_MANAGERS = [f"langchain_core.callbacks.manager:{a}CallbackManagerForLLMRun" for a in ("", "Async")]

seams.add(
    {
        "watching graphs": {
            "langgraph.pregel.main:Pregel.invoke,ainvoke,stream,astream": graphs.Graph
        },
        "watching nodes": {"langgraph.pregel._runner:run_with_retry,arun_with_retry": nodes.Node},
        "finding dead ends and loops of nodes": {
            "langgraph.pregel._loop:PregelLoop.tick": graphs.wrap_tick
        },
        "answering the tool calls of an aborted run": {
            "langgraph.pregel._loop:PregelLoop._first": conversations.wrap_first_step
        },
        "following a node's retry policy": {
            "langgraph.pregel._retry:_should_retry_on": nodes.wrap_retry_check
        },
        "finding loops of tasks": {"langgraph.pregel._runner:_call,_acall": nodes.wrap_task_call},
        "watching checkpoints": {
            f"{_SAVER}.get_tuple,aget_tuple": calls.storage("checkpoint read"),
            f"{_SAVER}.put,aput,put_writes,aput_writes": calls.storage("checkpoint write"),
        },
        # Not `abatch`: a store may call it from one task for all runs.
        "watching stores": {
            f"{_STORE}.get,aget,list_namespaces,alist_namespaces": calls.storage("store read"),
            f"{_STORE}.search,asearch": calls.storage("store search"),
            f"{_STORE}.put,aput,delete,adelete": calls.storage("store write"),
        },
        "watching chains": {
            f"{_RUNNABLE}{kind}.{methods}": spec
            for kind in ("Sequence", "Parallel", "Lambda")
            for methods, spec in (
                ("invoke,ainvoke,astream", graphs.Chain),
                ("stream", graphs.ChainStream),
            )
        },
        "telling a batch from a loop": {
            f"{_RUNNABLE}.batch,abatch": inside(calls.fan_out),
            f"{_RUNNABLE}Sequence.batch,abatch": inside(calls.fan_out),
            f"{_CHAT}.generate,agenerate": inside(calls.fan_out),
        },
        "watching tools": {"langchain_core.tools.base:BaseTool.run,arun": calls.ToolRun},
        "watching model calls": {
            f"{_CHAT}._generate_with_cache,_agenerate_with_cache": calls.Chat,
            f"{_CHAT}.stream,astream": calls.ChatStream,
            "langchain_core.language_models.llms:BaseLLM._generate_helper,_agenerate_helper": (
                calls.Completion
            ),
        },
        "counting tokens as progress": {
            **{f"{each}.on_llm_new_token": Tokens(calls.token) for each in _MANAGERS},
            **{f"?{each}.on_stream_event": Tokens(calls.stream_event) for each in _MANAGERS},
        },
        "excusing the rate limiter's pauses": {
            "langchain_core.rate_limiters:InMemoryRateLimiter.acquire,aacquire": Pause()
        },
        "comparing values": values.COMPARED,
    }
)

# The private attributes that are read, for `stallwatch check`.
for _owner, _names in {
    "langgraph.pregel._loop:PregelLoop": "channels,stream_keys,status,tasks,config,input",
    "langgraph.types:PregelExecutableTask": "proc,writers,writes,path",
    "langgraph.store.base.batch:AsyncBatchedBaseStore": "_task",
    _CHAT: "_convert_input",
}.items():
    for _name in _names.split(","):
        seams.private(f"{_owner}.{_name}", "following a graph")
