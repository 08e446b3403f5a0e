"""A loopback server that stands in for a push service or a dead man's switch."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from stallwatch import Culprit, Incident
from support import until

HANG = "hang"


class AlertServer(ThreadingHTTPServer):
    """Answers with the statuses in `script`, then with `otherwise`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.requests, self.script, self.otherwise = [], [], 200
        self.closing, self.body = threading.Event(), b"ok"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    @property
    def pushes(self):
        return [json.loads(request.body) for request in self.requests]

    def wait_for(self, count):
        until(lambda: len(self.requests) >= count)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        status = server.script.pop(0) if server.script else server.otherwise
        server.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        if status == HANG:
            server.closing.wait()
            return
        self.send_response(status)
        self.send_header("Content-Length", str(len(server.body)))
        self.end_headers()
        self.wfile.write(server.body)

    do_GET = do_POST

    def log_message(self, *args):
        pass


def stall(run="review", step="fetch", host="llm.example.com", **fields):
    """An incident like those of an outage."""
    detail = f"POST {host}: connected, no reply for 10m 00s"
    culprit = Culprit([run, step], "http", "app.py:41", detail, [f"app.py:41 in {step}"], [0])
    culprit = replace(culprit, reason="http_reply", peer=host)
    summary = f'Stalled: "{run}" has made no progress for 10m 00s'
    incident = Incident(kind="stall", run=run, summary=summary)
    usual = {"run_id": incident.id, "culprits": [culprit], "advice": "set a timeout"}
    return Incident(**{**vars(incident), **usual, **fields})
