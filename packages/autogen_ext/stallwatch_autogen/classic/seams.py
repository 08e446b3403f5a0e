"""Every place in classic AutoGen that is wrapped. A wrapper acts only in watched runs."""

from stallwatch.adapter import Pause, Tokens
from stallwatch_autogen.classic import calls, chats, threads
from stallwatch_autogen.classic.base import AGENT, WRAPPER, Method, adapter

seams, attach, install = adapter, adapter.attach, adapter.install

_GROUP = "autogen.agentchat.groupchat:GroupChat"


def _wrap_async_turn(original: Method) -> Method:
    turn: Method = adapter.wrapper(chats.Turn)(threads.wrap_async_turn(original))
    return turn


adapter.add(
    {
        "watching chats": {
            f"{AGENT}.initiate_chat,a_initiate_chat": chats.Chat,
            f"{AGENT}.initiate_chats,a_initiate_chats": chats.Sequence,
            "autogen:initiate_chats": chats.Sequence,
            "?autogen:a_initiate_chats": chats.Sequence,
            f"{AGENT}.receive,a_receive": chats.OutsideRuns,
            f"{_GROUP}*.select_speaker,a_select_speaker": chats.SelectSpeaker,
        },
        "watching turns": {
            f"{AGENT}*.generate_reply": chats.Turn,
            f"{AGENT}*.a_generate_reply": _wrap_async_turn,
            f"{AGENT}.process_all_messages_before_reply": threads.wrap_last_hook,
        },
        "watching model calls": {f"{WRAPPER}.create": calls.wrap_create},
        "counting tokens": {
            "autogen.io.console:IOConsole.print": Tokens(calls.streamed_text),
            "?autogen.events.client_events:StreamEvent.__init__": Tokens(calls.streamed_text),
        },
        "watching tools": {
            f"{AGENT}.execute_function,a_execute_function": calls.ToolCall,
            f"{AGENT}*.execute_code_blocks": calls.CodeRun,
            f"?{AGENT}._run_async_in_thread": threads.wrap_run_in_thread,
        },
        "excusing human input": {
            f"{AGENT}*.get_human_input,a_get_human_input": Pause(human=True),
            f"{_GROUP}.manual_select_speaker": Pause(human=True),
        },
        "excusing a slow reader of run_iter": {
            "?autogen.io.step_controller:StepController.wait_for_step": Pause(),
            "?autogen.io.step_controller:AsyncStepController.wait_for_step": Pause(),
        },
    }
)
