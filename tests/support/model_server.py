"""A scripted server on loopback that speaks OpenAI's chat API.

model.script = lambda request: Say("hello")     # or: model.play(Silence(), Say("hello"))
"""

import json
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Say:
    """Text, or tool calls as (name, arguments) pairs. A streamed reply comes word by word."""

    text: str = ""
    calls: list = field(default_factory=list)
    delay: float = 0.0
    gap: float = 0.0

    def __call__(self, exchange):
        exchange.server.closing.wait(self.delay)
        calls = [
            {
                "index": index,
                "id": f"call_{uuid.uuid4().hex}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for index, (name, arguments) in enumerate(self.calls)
        ]
        extra = {"tool_calls": calls} if calls else {}
        reason = "tool_calls" if calls else "stop"
        if not exchange.body.get("stream"):
            message = {"role": "assistant", "content": self.text, **extra}
            reply = exchange.completion("chat.completion", message=message, finish_reason=reason)
            reply["usage"] = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
            exchange.send_json(200, reply)
            return
        exchange.start_stream()
        for index, word in enumerate(self.text.split(" ")):
            exchange.send_delta({"role": "assistant", "content": " " * bool(index) + word})
            exchange.server.closing.wait(self.gap)
        exchange.send_delta(extra, reason)
        exchange.wfile.write(b"data: [DONE]\n\n")


def Call(name, **arguments):
    return Say(calls=[(name, arguments)])


@dataclass
class Silence:
    """Takes the request and never answers."""

    def __call__(self, exchange):
        exchange.server.closing.wait()


@dataclass
class Refusal:
    status: int
    headers: dict = field(default_factory=dict)

    def __call__(self, exchange):
        exchange.send_json(self.status, {"error": {"message": "refused"}}, self.headers)


class Exchange(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(self.body)
        self.server.script(self.body)(self)

    def log_message(self, *arguments):
        pass

    def completion(self, kind, **choice):
        choices = [{"index": 0, **choice}]
        identity = {"id": uuid.uuid4().hex, "created": 1, "model": "gpt-4o-mini-2024-07-18"}
        return {**identity, "object": kind, "choices": choices}

    def send_head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def send_json(self, status, value, headers=()):
        data = json.dumps(value).encode()
        kind = {"Content-Type": "application/json", "Content-Length": len(data)}
        self.send_head(status, {**kind, **dict(headers)})
        self.wfile.write(data)

    def start_stream(self):
        self.send_head(200, {"Content-Type": "text/event-stream"})

    def send_delta(self, delta, reason=None):
        chunk = self.completion("chat.completion.chunk", delta=delta, finish_reason=reason)
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, script=lambda request: Say("done")):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.script = script
        self.requests = []
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def play(self, *replies):
        """Give these replies in turn, and the last one from then on."""
        left = list(replies)
        self.script = lambda request: left.pop(0) if len(left) > 1 else left[0]

    def handle_error(self, request, address):
        """Clients that hang up are expected."""

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()
