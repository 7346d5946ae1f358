"""Servers for Tinker's SDK: on a thread of the test, or as the real command."""

import copy
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import tinker
from tinker import types
from tinker.proto.request_conv import forward_backward_request_to_proto

from tests.support.launches import ROOT, command, wait_until
from trainer.serve.access import Key, listen, url_of
from trainer.serve.command import config_of
from trainer.serve.server import serving
from trainer.serve.store import Store
from trainer.session.start import open_session

QUICK = ["trainer.launcher=local", "trainer.device=cpu", "trainer.precision=fp32", "serve.port=0"]
BUILT_IN = "rollout.name=hf"


@contextmanager
def running_session(model, folder):
    settings = [f"model.path={model}", f"trainer.default_local_dir={folder}", "session.max_rank=8"]
    with open_session(config_of([*QUICK, BUILT_IN, *settings])) as session:
        thread = threading.Thread(target=session.run)
        thread.start()
        try:
            yield session
        finally:
            session.close()
            thread.join()


@contextmanager
def server_on(session, folder, **limits):
    """A server with its own folder and limits. Several can use one session, to save time."""
    session = copy.copy(session)
    session.config = session.config.with_values({f"serve.{k}": v for k, v in limits.items()})
    settings = session.config.serve
    store, key = Store(folder / "checkpoints", settings.max_disk_gb), Key(folder, is_private=True)
    with listen(settings) as listener, serving(session, store, key, listener):
        yield Server(url_of(listener), folder, session.config.model.path)


class Server:
    """A server's address, with the SDK's clients for it and requests made by hand."""

    def __init__(self, url, folder, model):
        self.url, self.folder, self.model = url, folder, str(model)
        self.key = (folder / "api_key").read_text()

    def service(self):
        return tinker.ServiceClient(base_url=self.url, api_key=self.key)

    def rest(self):
        return tinker.RestClient(base_url=self.url, api_key=self.key)

    def download(self, path, folder):
        folder.mkdir()
        for name, url in self.rest().get_external_weights_urls(path).result().urls.items():
            urllib.request.urlretrieve(url, folder / name)
        return folder

    def saved_folders(self):
        return list((self.folder / "checkpoints").iterdir())

    def send(self, path, body=None, method="POST", key=None):
        """Return the status, and the body as JSON or else as bytes."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        target = path if path.startswith("/") else f"/api/v1/{path}"
        connection.request(method, target, data, {"X-API-Key": self.key if key is None else key})
        with connection.getresponse() as response:
            content = response.read()
            is_json = "json" in response.headers.get("Content-Type", "")
        connection.close()
        return response.status, json.loads(content) if is_json else content

    def result(self, accepted):
        status, future = accepted
        assert status == 200, future
        while (reply := self.send("retrieve_future", {"request_id": future["request_id"]}))[
            0
        ] == 408:
            pass
        return reply[1]

    def open(self):
        body = {"tags": [], "user_metadata": {}, "sdk_version": tinker.__version__}
        return self.send("create_session", body)[1]["session_id"]

    def creation(self, client, number=0, rank=2):
        lora = {"rank": rank, "seed": 1}
        body = {"session_id": client, "model_seq_id": number, "base_model": self.model}
        return self.send("create_model", body | {"lora_config": lora})

    def adapter(self, client=None):
        return self.result(self.creation(client or self.open()))["model_id"]

    def passing(self, model_id, number, data=None, loss="cross_entropy", forward_only=False):
        given = types.ForwardBackwardInput(data=data or [lesson()], loss_fn=loss)
        request = types.ForwardBackwardRequest(
            forward_backward_input=given, model_id=model_id, seq_id=number
        )
        message = forward_backward_request_to_proto(request)
        message.forward_only = forward_only
        return self.send("forward_backward", message.SerializeToString())

    def step(self, model_id, number, **adam):
        body = {
            "model_id": model_id,
            "seq_id": number,
            "adam_params": {"learning_rate": 0.01} | adam,
        }
        return self.send("optim_step", body)

    def save(self, model_id, number, route="save_weights", **fields):
        return self.result(self.send(route, {"model_id": model_id, "seq_id": number} | fields))

    def sampler(self, client, number=0, **source):
        body = {"session_id": client, "sampling_session_seq_id": number}
        answer = self.send("create_sampling_session", body | (source or {"base_model": self.model}))
        return answer[1]["sampling_session_id"]

    def sampling(self, sampler_id, number=0, prompt=(5, 6), params=None, **fields):
        body = {
            "sampling_session_id": sampler_id,
            "seq_id": number,
            "prompt": {"chunks": [{"type": "encoded_text", "tokens": list(prompt)}]},
            "sampling_params": params or {"max_tokens": 2},
        }
        return self.send("asample", body | fields)


def datum(tokens, **inputs):
    inputs = {"target_tokens": list(tokens[1:])} | inputs
    return types.Datum(types.ModelInput.from_ints(list(tokens[:-1])), inputs)


def lesson(weight=1.0):
    return datum([5, 6, 7, 8], weights=[0.0, 1.0, weight])


class Command:
    """`tandem serve` as a process, on a host of tests/support/hosts.py or on this one."""

    def __init__(self, folder, model, *settings, host=None):
        self.folder, self.model, self.log = folder, model, Path(f"{folder}.log")
        line = command(
            "serve", f"model.path={model}", f"trainer.default_local_dir={folder}", *settings
        )
        environment = {"PYTHONPATH": str(ROOT), "TINKER_API_KEY": ""}
        with self.log.open("w") as log:
            options = {"stdout": log, "stderr": subprocess.STDOUT, "cwd": folder.parent}
            if host:
                self.process = host.start(*line, env=environment, **options)
            else:
                self.process = subprocess.Popen(line, env=os.environ | environment, **options)

    def __enter__(self):
        try:
            wait_until(lambda: self._url() or self.process.poll() is not None, timeout_s=400)
            assert self._url(), self.log.read_text()
        except BaseException:
            self.process.kill()
            raise
        self.server = Server(self._url(), self.folder, self.model)
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            print(self.log.read_text(), file=sys.stderr)

    def _url(self):
        found = re.search(r"TINKER_BASE_URL=(\S+)\n", self.log.read_text())
        return found and found[1]
