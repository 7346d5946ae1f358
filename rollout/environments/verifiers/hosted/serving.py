"""Answer the host's one request: list an environment's tasks, or play its episodes."""

import asyncio
import json
import os
import signal
import time
from functools import partial
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.runtimes import subprocess as subprocess_runtime
from verifiers.v1.utils.generic import deep_merge

from rollout.environments.verifiers.hosted.chat import run_chats_in_process
from rollout.environments.verifiers.hosted.episodes import Player
from rollout.environments.verifiers.hosted.guards import Guards
from rollout.environments.verifiers.hosted.loading import checked_config
from rollout.environments.verifiers.hosted.tasks import listed
from rollout.environments.verifiers.hosted.tool_servers import fork_tool_servers
from tandem_internal.channel import Channel

MAX_MESSAGE_BYTES = 2**31


def answer(request: dict[str, Any], channel: Channel) -> None:
    key, url = f"{request['key']}.env", request.get("url", "")
    guards = Guards(request["options"], key, url)
    # This comes before the environment is imported, which may already run its code.
    guards.install(request["timeout_s"])

    def config_with(taskset: dict[str, Any]) -> Any:
        options = deep_merge(request["options"], {"taskset": taskset})
        return checked_config(request["name"], options, key, guards)

    if "listings" in request:
        tasks = [
            listed(vf.load_environment(config_with(taskset)), most, key)
            for taskset, most in request["listings"]
        ]
        channel.send_json(["ready", tasks])
        return
    # Episodes work in this folder, which is removed even if the host is killed.
    subprocess_runtime.CACHE_DIR = Path(request["folder"])
    config = config_with({})
    fork_tool_servers()
    run_chats_in_process()
    heartbeat = _Heartbeat(channel, request["heartbeat_s"], request["timeout_s"])
    asyncio.run(_serve(config, url, channel, heartbeat))


class _Heartbeat:
    """It shows that the event loop turns, and interrupts the code that blocks it when told to."""

    def __init__(self, channel: Channel, interval_s: float, timeout_s: float) -> None:
        self._channel, self._interval_s, self._timeout_s = channel, interval_s, timeout_s
        self._beaten_at = time.monotonic()

    async def run(self) -> None:
        signal.signal(signal.SIGURG, self._interrupt)
        while True:
            self._beat()
            await asyncio.sleep(self._interval_s)

    def _beat(self) -> None:
        self._beaten_at = time.monotonic()
        self._channel.send_json(["alive"])

    def _interrupt(self, *_: object) -> None:
        # A signal that comes late must not hit the next episode's code.
        if time.monotonic() - self._beaten_at < self._timeout_s:
            return
        self._beat()
        raise RuntimeError(f"This code blocked for {self._timeout_s:g} s, the agent's timeout_s.")


async def _serve(config: Any, url: str, channel: Channel, heartbeat: _Heartbeat) -> None:
    env = vf.load_environment(config)
    player = Player(env, url)
    running: dict[int, asyncio.Task[None]] = {}

    async def play(episode_id: int, task: str, key: str) -> None:
        channel.send_json(["ended", episode_id, *await player.play(task, key)])

    async with env.serving():
        await channel.move_to_event_loop()
        channel.send_json(["ready", os.getpid()])
        beats = asyncio.create_task(heartbeat.run())
        while text := await channel.next_json(MAX_MESSAGE_BYTES):
            match json.loads(text):
                case ["play", episode_id, task, key]:
                    running[episode_id] = asyncio.create_task(play(episode_id, task, key))
                    running[episode_id].add_done_callback(partial(running.pop, episode_id))
                case ["cancel", episode_id] if episode_id in running:
                    running[episode_id].cancel()
        unfinished = [beats, *running.values()]
        for one in unfinished:
            one.cancel()
        await asyncio.wait(unfinished)
