"""Be one node of a Ray cluster that belongs to a single job: `python -m single_controller.ray.node HOST:PORT [FOLDER]`.

With a folder for Ray's files, it is the head. All other ports are picked freely, so jobs can share a machine.
"""

import os
import socket
import sys

from ray.scripts.scripts import start

from config.system.machine import shielding_children
from single_controller.ray.cluster import OWN_NODE_ENVIRONMENT, node_sizes, without_api_server


def own_address(head: str, port: int) -> str:
    """That of the interface which leads to the head. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((head, port))
        return str(probe.getsockname()[0])


def main(address: str, folder: str | None = None) -> None:
    head, _, port = address.rpartition(":")
    os.environ.update(OWN_NODE_ENVIRONMENT)
    options = {
        **{name.replace("_", "-"): value for name, value in node_sizes().items()},
        **({"port": port, "temp-dir": folder, "include-dashboard": "false"} if folder else {"address": address}),
        "node-ip-address": own_address(head, int(port)),
        **dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0),
    }
    flags = ["--block", *["--head"] * bool(folder), *(f"--{name}={value}" for name, value in options.items())]
    with shielding_children(), without_api_server():
        start.main(flags, standalone_mode=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
