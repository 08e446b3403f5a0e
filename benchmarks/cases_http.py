"""One 10,000-chunk stream through the openai SDK, bare and inside a watched step.

The server has its own process, so that its CPU time isn't counted.
"""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import compared

CHUNKS = 10_000


@compared("bare", "stallwatch")
def httpx_stream(variant):
    import openai

    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            with openai.OpenAI(base_url=url, api_key="none") as client:

                def bare():
                    messages = [{"role": "user", "content": "Count."}]
                    reply = client.chat.completions.create(
                        model="m", messages=messages, stream=True
                    )
                    assert sum(1 for _ in reply) == CHUNKS

                def observed():
                    with watchdog.run("stream") as run, run.step("ask") as step:
                        bare()
                        assert step.io is not None

                if variant != "bare":
                    from stallwatch import Watchdog

                    watchdog = Watchdog()
                yield bare if variant == "bare" else observed
        finally:
            server.terminate()


def _event(data):
    """Each event is an HTTP chunk of its own, which is the most work for an observer."""
    line = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(line), line)


def _token(number):
    choice = {"index": 0, "delta": {"content": f" {number}"}, "finish_reason": None}
    chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return json.dumps(chunk | {"choices": [choice]}, separators=(",", ":"))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as listener:
        listener.body = (
            b"".join(map(_event, [*map(_token, range(CHUNKS)), "[DONE]"])) + b"0\r\n\r\n"
        )
        print(listener.server_port, flush=True)
        listener.serve_forever()
