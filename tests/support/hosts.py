"""Hosts as network namespaces. They are joined to each other and have no route out."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.launches import wait_until

ADDRESSES = ("10.99.0.1", "10.99.0.2")


class Host:
    def __init__(self, address, environment):
        self.address, self.environment = address, environment
        self.holder = subprocess.Popen(["unshare", "--net", "--mount", "sleep", "infinity"])
        wait_until(lambda: psutil.Process(self.holder.pid).name() == "sleep")
        self._namespace = Path(f"/proc/{self.holder.pid}/ns/net").readlink()

    def start(self, *command, cwd="/", env=None, **options):
        enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--mount"]
        line = [*enter, "env", f"--chdir={cwd}", *map(str, command)]
        return subprocess.Popen(line, env=self.environment | (env or {}), text=True, **options)

    def run(self, *command, check=True, **options):
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        output = process.communicate(timeout=400)[0]
        assert not (check and process.returncode), output
        return subprocess.CompletedProcess(command, process.returncode, output)

    def processes(self):
        """All that was started on this host, however it has detached itself."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                namespace = Path(f"/proc/{process.pid}/ns/net").readlink()
                if namespace == self._namespace and process.pid != self.holder.pid:
                    found.append(process)
        return found

    def kill_processes(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def two_hosts(home):
    has_tools = all(map(shutil.which, ("ip", "unshare", "nsenter")))
    trial = ["unshare", "--net", "--mount", "true"]
    if not has_tools or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("network namespaces need root, iproute2 and util-linux")
    # With this file, a Ray head does not look for cloud metadata.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_", "GLOO_", "VLLM_"))
    }
    environment |= {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    }
    hosts = [Host(address, dict(environment)) for address in ADDRESSES]
    try:
        wire = f"ip link add wire type veth peer name wire netns {hosts[1].holder.pid}"
        hosts[0].run(*wire.split())
        for host in hosts:
            host.run("ip", "link", "set", "lo", "up")
            host.run("ip", "addr", "add", f"{host.address}/24", "dev", "wire")
            host.run("ip", "link", "set", "wire", "up")
        yield hosts
    finally:
        for host in hosts:
            host.kill_processes()
            host.holder.kill()
            host.holder.wait()
