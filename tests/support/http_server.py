"""A scripted HTTP/1.1 server on loopback that keeps its connections and can misbehave.

It answers in Anthropic's format on /messages, in Bedrock's on /converse, and else in OpenAI's.
"""

import json
import select
import socket
import struct
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stallwatch.http.exchange import BURST
from support import until

DRIP = 0.03


def say(*words, gap=0.0, gzip=False):
    def reply(http):
        if not http.streams:
            return http.whole(200, http.message("".join(words)))
        http.begin(gzip=gzip)
        http.preamble()
        for word in words:
            http.word(word)
            http.server.closing.wait(gap)
        http.finish_stream()

    return reply


def refuse(status, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    said = {"message": "the server says no"}
    return lambda http: http.whole(status, {"error": said, **said}, named)


def silence(http):
    http.server.closing.wait()


def hang_up(http):
    http.close_connection = True


def half_body(http):
    http.head(200, {"Content-Type": "application/json", "Content-Length": 4000})
    http.wfile.write(b'{"id": "x", "choices": [')
    silence(http)


def dripped_spaces(http):
    http.begin("application/json")
    http.forever(lambda: http.chunk(b" "))


def dripped_headers(http):
    http.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
    http.forever(lambda: http.wfile.write(b"x"))


def keep_alives(*words, beat=b": keep-alive\n\n", gzip=False, chunked=True):
    """A stream with these words, and then only beats."""

    def reply(http):
        http.begin(gzip=gzip, chunked=chunked)
        http.preamble()
        for word in words:
            http.word(word)
        http.forever(lambda: beat and http.chunk(beat))

    return reply


def empty_deltas(*words):
    def reply(http):
        http.begin()
        http.preamble()
        for word in words:
            http.word(word)
        http.forever(lambda: http.word(""))

    return reply


def slowly(words, client, between, gzip=False):
    """Sends each word once the client has heard the one before, and `between` has been called."""

    def reply(http):
        http.begin(gzip=gzip)
        http.preamble()
        for word in words:
            http.word(word)
            until(lambda word=word: word in client.heard)
            between()
            time.sleep(2 * BURST)
        http.finish_stream()

    return reply


PING = b'event: ping\ndata: {"type": "ping"}\n\n'


def endless(http):
    http.begin()
    http.preamble()
    http.forever(lambda: http.word(str(time.monotonic())))


def overloaded(*words):
    """A 200 whose stream ends in an error."""

    def reply(http):
        http.begin()
        http.preamble()
        for word in words:
            http.word(word)
        error = {"type": "overloaded_error", "message": "the server says no"}
        if http.bedrock:
            http.chunk(aws_message("serviceUnavailableException", error))
        elif http.anthropic:
            http.event("error", error=error)
        else:
            http.chunk(f"data: {json.dumps({'error': error})}\n\n".encode())
        http.wfile.write(b"0\r\n\r\n")

    return reply


def aws_message(name, fields):
    kind = "exception" if name.endswith("Exception") else "event"
    headers = b"".join(
        struct.pack(f"!B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
        for key, value in {f":{kind}-type": name, ":message-type": kind}.items()
    )
    payload = json.dumps(fields).encode()
    data = struct.pack("!II", len(headers) + len(payload) + 16, len(headers))
    data += struct.pack("!I", zlib.crc32(data)) + headers + payload
    return data + struct.pack("!I", zlib.crc32(data))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.streams = b'"stream":true' in self.body.replace(b" ", b"")
        self.bedrock = "/converse" in self.path
        self.streams |= self.path.endswith("/converse-stream")
        self.anthropic = self.path.endswith("/messages")
        self.server.next_reply(self)(self)

    do_GET = do_POST

    def do_CONNECT(self):
        """As a proxy, to another loopback server."""
        self.server.requests.append({"tunnel": self.path})
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.head(200, {})
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def log_message(self, *arguments):
        pass

    def head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def whole(self, status, value, headers=()):
        data = json.dumps(value).encode()
        kind = {"Content-Type": "application/json", "Content-Length": len(data)}
        self.head(status, kind | dict(headers))
        self.wfile.write(data)

    def begin(self, kind="text/event-stream", gzip=False, chunked=True):
        kind = "application/vnd.amazon.eventstream" if self.bedrock and self.streams else kind
        gzip = gzip and not self.bedrock
        self.chunked, self.packer = chunked, zlib.compressobj(wbits=31) if gzip else None
        framing = {"Transfer-Encoding": "chunked"} if chunked else {"Connection": "close"}
        packing = {"Content-Encoding": "gzip"} if gzip else {}
        self.head(200, {"Content-Type": kind, **framing, **packing})

    def chunk(self, data, mode=zlib.Z_SYNC_FLUSH):
        if self.packer:
            data = self.packer.compress(data) + self.packer.flush(mode)
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if self.chunked else data)

    def forever(self, beat):
        while not self.server.closing.wait(DRIP):
            beat()

    def message(self, text):
        if self.bedrock:
            return {"output": {"message": {"role": "assistant", "content": [{"text": text}]}}}
        if self.anthropic:
            content = [{"type": "text", "text": text}]
            usage = {"input_tokens": 1, "output_tokens": 1}
            return {"type": "message", "role": "assistant", "content": content, "usage": usage}
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        return self.completion("chat.completion", choice) | {"usage": usage}

    def completion(self, kind, choice):
        identity = {"id": str(len(self.server.requests)), "created": 1, "object": kind}
        return {**identity, "model": "gpt-4o-mini-2024-07-18", "choices": [{"index": 0, **choice}]}

    def event(self, kind, **fields):
        self.chunk(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

    def delta(self, **delta):
        data = json.dumps(self.completion("chat.completion.chunk", {"delta": delta}))
        self.chunk(f"data: {data}\n\n".encode())

    def preamble(self):
        if self.bedrock:
            self.chunk(aws_message("messageStart", {"role": "assistant"}))
        elif self.anthropic:
            self.event("message_start", message=self.message("") | {"content": []})
            self.event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        else:
            self.delta(role="assistant", content="")

    def word(self, text):
        if self.bedrock:
            self.chunk(aws_message("contentBlockDelta", {"delta": {"text": text}}))
        elif self.anthropic:
            self.event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})
        else:
            self.delta(content=text)

    def finish_stream(self):
        last = b'event: message_stop\ndata: {"type": "message_stop"}' if self.anthropic else None
        end = aws_message("messageStop", {"stopReason": "end_turn"}) if self.bedrock else None
        self.chunk(end or (last or b"data: [DONE]") + b"\n\n", zlib.Z_FINISH)
        self.wfile.write(b"0\r\n\r\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        self.closing, self._lock = threading.Event(), threading.Lock()
        self.play(say("hello"))
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def play(self, *replies):
        """Forget the requests so far. Give these replies in turn, and the last one from then on."""
        self._replies, self.requests = list(replies), []

    def next_reply(self, http):
        with self._lock:
            seen = {"headers": http.headers.items(), "body": http.body, "at": time.monotonic()}
            self.requests.append(seen | {"port": http.client_address[1]})
            return self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]

    def handle_error(self, request, address):
        """Clients that hang up are expected."""

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Deaf:
    """A port that accepts connections and reads nothing, so a TLS handshake never ends."""

    def __enter__(self):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.host = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self.url = f"https://{self.host}"
        return self

    def __exit__(self, *error):
        self._socket.close()
