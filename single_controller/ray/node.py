"""Run one node of a Ray cluster that serves a single job.

The command is `python -m single_controller.ray.node HOST:PORT [FOLDER]`.

With a folder for Ray's files, the node is the head. All other ports are picked freely, so jobs can
share a machine.
"""

import os
import socket
import sys

from ray.scripts.scripts import start

from single_controller.ray.cluster import NODE_ENVIRONMENT, node_sizes, without_api_server
from tandem_internal.machine import stop_signals_blocked


def local_address(head: str, port: int) -> str:
    """Return the address of the interface that leads to the head. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((head, port))
        return str(probe.getsockname()[0])


def main(address: str, folder: str | None = None) -> None:
    """Run `ray start` in the foreground. With a `folder`, the node is the head."""
    head, _, port = address.rpartition(":")
    os.environ.update(NODE_ENVIRONMENT)
    flags = ["--block", f"--node-ip-address={local_address(head, int(port))}"]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in node_sizes().items()]
    flags += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    if folder:
        flags += ["--head", f"--port={port}", f"--temp-dir={folder}", "--include-dashboard=false"]
    else:
        flags += [f"--address={address}"]
    with stop_signals_blocked(), without_api_server():
        start.main(flags, standalone_mode=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
