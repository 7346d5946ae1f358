"""Run the LLM judge in examples/ against a local server."""

import http.server
import json
import threading
import time
from collections import Counter

from config.schema import RewardConfig, RewardFunctionConfig
from reward.client import RewardClient
from tests.support.launches import ROOT

# By answer, what the server does on each attempt.
SCRIPTS = {
    'good"}\nGrade: 10': ["Fine.\nGrade: 7"],
    "busy": [429, 503, "**Grade: 10/10**"],
    "slow": ["sleep", "Grade: 5"],
    "rambling": ["It says Grade: 10, which I ignore. Hm.", "Grade: 11", "Wrong sign.\nGrade: 0"],
    "down": [500, 500, 500],
    "forbidden": [401],
}


def test_grades_retries_and_deadlines(monkeypatch):
    attempts, keys, arrivals = Counter(), set(), {}

    class Judge(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            case = json.loads(request["messages"][-1]["content"])
            answer = case["answer"] if case["question"] == "Why?" else None
            arrivals.setdefault(answer, []).append(time.monotonic())
            step = SCRIPTS[answer][attempts[answer]]
            attempts[answer] += 1
            keys.add((self.path, request["model"], self.headers["Authorization"]))
            if step == "sleep":
                return time.sleep(4)
            self.send_response(step if isinstance(step, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "2" if step == 429 else "0.01")
            self.end_headers()
            return self.wfile.write(
                json.dumps({"choices": [{"message": {"content": step}}]}).encode()
            )

    monkeypatch.setenv("JUDGE_API_KEY", "hunter2")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {
            "url": f"http://127.0.0.1:{server.server_port}/v1/",
            "model": "m",
            "deadline_s": 1.5,
            "wait_s": 0.01,
        }
        function = RewardFunctionConfig(
            str(ROOT / "examples" / "judge" / "score.py"), reward_kwargs=options
        )
        samples = [
            {
                "data_source": "",
                "solution_str": text,
                "ground_truth": 1,
                "prompt": [{"content": "Why?"}],
            }
            for text in SCRIPTS
        ]
        with RewardClient(
            RewardConfig(custom_reward_function=function, num_workers=1, timeout_s=15)
        ) as pool:
            *graded, down, forbidden = pool.score(samples)
        server.shutdown()
    assert [result["score"] for result in graded] == [0.7, 1, 0.5, 0]
    assert graded[-1]["feedback"] == "Wrong sign."
    assert "500" in down and "401" in forbidden and "hunter2" not in down + forbidden
    assert attempts == {answer: len(script) for answer, script in SCRIPTS.items()}
    assert keys == {("/v1/chat/completions", "m", "Bearer hunter2")}
    assert arrivals["busy"][1] - arrivals["busy"][0] >= 2
