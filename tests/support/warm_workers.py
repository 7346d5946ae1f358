"""Ray workers that are forked from a process which has imported torch and transformers.

Those imports take five seconds in each of the dozens of workers that the tests start. Ray runs this
file in place of Python, and it hands the worker's command line to a server that has imported them.
Ray and Tandem are still imported anew, under the worker's own variables.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

LIBRARIES = (
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "peft",
)
# Forks share their server's hash seed. With two servers, ranks still order their sets differently.
SERVERS = 2
PR_SET_PDEATHSIG = 1
STANDARD_FILES = [0, 1, 2]


@contextmanager
def warm_runtime():
    """Give a `runtime_env` for `ray.init`, under which workers are forked."""
    python = [sys.executable, "-P", __file__]
    with ExitStack() as cleanup:
        address = f"{cleanup.enter_context(tempfile.TemporaryDirectory(dir='/tmp'))}/socket"
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            for _ in range(SERVERS):
                server = subprocess.Popen(
                    [*python, "serve"], stdin=listener, env=os.environ | {"OMP_NUM_THREADS": "1"}
                )
                cleanup.callback(server.wait)
                cleanup.callback(server.kill)
        yield {"py_executable": " ".join([*python, address])}


def _ask_for_worker(address, *arguments):
    """Stand in for the worker, as Ray's child, for as long as it lives."""
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"!"], STANDARD_FILES)
        request = [arguments, os.getcwd(), dict(os.environ)]  # noqa: PTH109
        server.sendall(json.dumps(request).encode() + b"\n")
        server.recv(1)


def _serve():
    _die_with_parent()
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the workers.
    listener = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    while True:
        client, _ = listener.accept()
        if not os.fork():
            listener.close()
            return _become_worker(client)
        client.close()


def _become_worker(client):
    _die_with_parent()
    os.setsid()  # Ray kills a worker's whole process group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, files, _, _ = socket.recv_fds(client, 1, len(STANDARD_FILES))
    for file, standard in zip(files, STANDARD_FILES, strict=True):
        os.dup2(file, standard)
        os.close(file)
    sys.argv, folder, variables = json.loads(client.makefile().readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    # A new process would seed these at random, and ranks must not agree by chance.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    runpy.run_path(sys.argv[0], run_name="__main__")


def _die_with_parent():
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve()
    else:
        _ask_for_worker(*sys.argv[1:])
