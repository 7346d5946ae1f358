"""Servers on loopback: a real vLLM server, and a stand-in on stock transformers for faults."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers as tf

from tests.support.launches import wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class VllmServer:
    """vLLM's OpenAI server in fp32, which can be killed and started again at the same address."""

    def __init__(self, folder, log, *options):
        self.port, self.log = free_port(), log
        self.url = f"http://127.0.0.1:{self.port}"
        # This is the module's entry point, since the CPU build's `vllm` cannot find its version.
        module = "vllm.entrypoints.launchers.api_server.entry"
        self.command = [sys.executable, "-m", module, f"--model={folder}"]
        self.command += ["--host=127.0.0.1", f"--port={self.port}", "--enforce-eager"]
        self.command += ["--dtype=float32", *options]

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        environment = os.environ | {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "HF_HUB_OFFLINE": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "TORCH_COMPILE_DISABLE": "1",
        }
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        return self

    def wait(self):
        def is_up():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with suppress(OSError), direct.open(f"{self.url}/health", timeout=5):
                return True

        wait_until(is_up, 400)
        return self

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class StandIn(ThreadingHTTPServer):
    """vLLM's routes. `fault` gets each path and answer, and may return a status or other JSON."""

    request_queue_size = 128

    def __init__(self, folder, tokenizer=None, context=512, max_logprobs=20, key=None, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        is_classifier = "Classification" in tf.AutoConfig.from_pretrained(folder).architectures[0]
        kind = tf.AutoModelForSequenceClassification if is_classifier else tf.AutoModelForCausalLM
        self.model = kind.from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = tokenizer or tf.AutoTokenizer.from_pretrained(folder)
        self.name, self.context, self.max_logprobs = str(folder), context, max_logprobs
        self.key, self.lock, self.requests = key, threading.Lock(), []
        self.fault = lambda path, answer: None

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # A client may cancel.
            super().handle_error(request, client_address)

    def answer(self, path, body):
        self.requests.append((path, body))
        if path == "/v1/models":
            return 200, {"data": [{"id": self.name, "max_model_len": self.context}]}
        if path == "/detokenize":
            return 200, {"prompt": self.tokenizer.decode(body["tokens"])}
        if path == "/tokenize":
            ids = self.tokenizer.encode(body["prompt"], add_special_tokens=False)
            return 200, {"tokens": ids, "token_strs": self.tokenizer.convert_ids_to_tokens(ids)}
        ids = body["input" if path == "/classify" else "prompt"]
        with torch.no_grad():
            logits = self.model(torch.tensor([ids])).logits[0]
        if path == "/classify":
            scores = logits if body.get("use_activation") is False else logits.sigmoid()
            return 200, {"data": [{"probs": scores.tolist()}], "usage": {"prompt_tokens": len(ids)}}
        if (k := body["prompt_logprobs"]) > self.max_logprobs:
            return 400, {"error": {"message": f"{k} is greater than max allowed"}}
        entries = [
            {one: {"logprob": row[one].item()} for one in [token, *row.topk(k).indices.tolist()]}
            for token, row in zip(ids[1:], logits.log_softmax(-1), strict=False)
        ]
        return 200, {"choices": [{"prompt_logprobs": [None, *entries]}]}

    def sent_to(self, wanted):
        return [body for path, body in self.requests if path == wanted]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        given = self.headers["Authorization"]
        if server.key and given != f"Bearer {server.key}":
            status, answer = 401, {"error": {"message": f"{given} is wrong"}}
        else:
            with server.lock:
                status, answer = server.answer(self.path, body)
        if isinstance(changed := server.fault(self.path, answer), int):
            status, answer = changed, {"error": {"message": f"Down, for {given}"}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(changed if isinstance(changed, dict) else answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(folder, **options):
    with StandIn(folder, **options) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
