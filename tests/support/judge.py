"""An OpenAI-style server on loopback that judges by a rule, with the faults of a test's choice."""

import json
import re
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Asked(NamedTuple):
    """A request, read as a model would read it."""

    body: dict
    case: dict
    keys: list[str]
    top: int

    @property
    def text(self):
        return self.body["messages"][-1]["content"]

    @property
    def responses(self):
        return list(self.case.get("responses", {"1": self.case.get("response")}).values())

    def filled(self, *grades):
        """The form, with these grades and a reason for each."""
        values = iter(grades)
        return json.dumps(
            {key: next(values) if key.startswith("grade") else 'A "reason".' for key in self.keys}
        )


def by_rule(asked):
    """Equality for a reference, a criterion's presence for a rubric, and the length for a rank."""
    case = asked.case
    if asked.top == 1:
        return asked.filled(int(case["response"] == case["reference"]))
    if asked.top == 10:
        return asked.filled(*(10 * (one in case["response"]) for one in case["criteria"].values()))
    return asked.filled(*(min(100, len(one)) for one in asked.responses))


class JudgeServer(ThreadingHTTPServer):
    """`fault` sees each `Asked`. It may return a status, a reply's text, a choice or raw bytes."""

    request_queue_size = 128

    def __init__(self, judge=by_rule, key=None, base="/v1"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}{base}"
        self.judge, self.key, self.base, self.models = judge, key, base, ["the-judge"]
        self.fault, self.retry_after = lambda asked: None, "0"
        self.asked, self.usage, self.lock = [], Counter(), threading.Lock()
        self.running = self.most_running = 0

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # A client may cancel.
            super().handle_error(request, client_address)

    def complete(self, body):
        text = body["messages"][-1]["content"]
        case, end = json.JSONDecoder().raw_decode(text) if text.startswith("{") else ({}, 0)
        top = re.search(r"from 0 to (\d+)>", text[end:])
        asked = Asked(body, case, re.findall(r'"(\w+)":', text[end:]), int(top[1]) if top else 0)
        with self.lock:
            self.asked.append(asked)
            self.running += 1
            self.most_running = max(self.most_running, self.running)
        reply = self.fault(asked)
        reply = (self.judge(asked) if case else "OK") if reply is None else reply
        with self.lock:
            self.running -= 1
            if isinstance(reply, int | bytes):
                return reply
            choice = {"message": {"content": reply}} if isinstance(reply, str) else reply
            usage = {"prompt_tokens": len(text), "completion_tokens": 7}
            self.usage.update(usage, calls=1)
        return {"choices": [choice], "usage": usage}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, given = self.server, self.headers["Authorization"]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        if given != (server.key and f"Bearer {server.key}"):
            answer = 401
        elif self.path == f"{server.base}/models":
            answer = {"data": [{"id": name} for name in server.models]}
        elif self.path == f"{server.base}/chat/completions" and body["model"] in server.models:
            answer = server.complete(body)
        else:
            answer = 404
        status = answer if isinstance(answer, int) else 200
        answer = answer if status == 200 else {"error": {"message": f"No, {given}"}}
        self.send_response(status)
        self.send_header("Retry-After", server.retry_after)
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def judge_server(**options):
    with JudgeServer(**options) as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
