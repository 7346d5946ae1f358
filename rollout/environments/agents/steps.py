"""What a forked agent process runs for a workspace: one program, with or without the network.

Standard input is a socket. It brings the program's command line, and then the program's own input.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys
from pathlib import Path
from typing import Any

from config.schema import ROLLOUT
from tandem_internal.channel import Channel
from tandem_internal.keeper import PR_SET_PDEATHSIG, prctl

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
OFFLINE_ADDRESS = ("127.0.0.1", 28471)
"""Where the endpoint listens in a network that has nothing else."""


def run_step(_key: str) -> None:
    """Become the program. Without the network, first send the service a socket to listen on."""
    channel = Channel(socket.socket(fileno=os.dup(0)))
    request: dict[str, Any] = channel.receive()
    command, variables = request["command"], request["variables"]
    try:
        if request["is_offline"]:
            _leave_network()
            with socket.create_server(OFFLINE_ADDRESS) as listener:
                socket.send_fds(channel.socket, [b"."], [listener.fileno()])
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvpe(command[0], command, os.environ if variables is None else variables)
    except OSError as error:
        print(f"{command[0]} cannot be started: {error}", file=sys.stderr, flush=True)
        os._exit(1)


def _leave_network() -> None:
    """Enter a network with only a loopback interface, which takes no privilege."""
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER | CLONE_NEWNET):
        raise OSError(
            f"this node gives it no network of its own ({os.strerror(ctypes.get_errno())}). Allow "
            f"user namespaces, or set {ROLLOUT}.agent.workspace.network=true."
        )
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # New credentials may have cleared it.
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
