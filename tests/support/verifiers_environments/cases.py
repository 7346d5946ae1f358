"""An environment of verifiers whose task does what its `case` says."""

import asyncio
import os
import random
import time

import verifiers.v1 as vf
from verifiers.v1.runtimes import PrimeConfig, make_runtime

__all__ = ["Cases"]
SCRIPT = '# /// script\n# dependencies = ["{}"]\n# ///\nprint(0.5)'


class Data(vf.TaskData):
    case: str = "plain"
    url: str = ""
    number: int = 0


class Verdict(vf.Judge):
    prompt = "Is {reply} right?"

    def parse(self, response):
        return float(response.text)


class Case(vf.Task[Data]):
    async def setup(self, trace, runtime):
        assert self.data.case != "setup", "The set-up is broken."

    @vf.stop
    async def is_done(self, response: vf.Response) -> bool:
        assert self.data.case != "hook", "The hook cannot read the reply."
        return False

    @vf.reward(weight=2)
    async def correct(self, trace, runtime):
        match self.data.case:
            case "exit":
                os._exit(3)
            case "block":
                time.sleep(600)
            case "hang":
                await asyncio.sleep(600)
            case "judge" | "swallow":
                judge = Verdict(vf.JudgeConfig(base_url=self.data.url, api_key_var="NONE"))
                try:
                    return (await judge.evaluate(reply=trace.last_reply)).parsed
                except Exception:
                    if self.data.case == "judge":
                        raise
                    return 0
            case "cloud":
                make_runtime(PrimeConfig())  # It is never started.
            case "script":
                return float((await runtime.run_uv_script(SCRIPT.format(self.data.url))).stdout)
            case "secret":
                return float("HF_TOKEN" in os.environ)
        return float(int(trace.last_reply) == 7)

    @vf.reward(weight=0.5)
    async def short(self, trace):
        return 1 / len(trace.last_reply)

    @vf.metric
    async def turns(self, trace):
        return trace.num_turns


class Config(vf.TasksetConfig):
    first: int = 0
    count: int = 50
    prompts: int = 10**6
    is_random: bool = False
    image: str | None = None


class Cases(vf.Taskset[Case, Config]):
    def load(self):
        config = self.config
        for number in range(config.first, config.first + config.count):
            number = random.randrange(10**6) if config.is_random else number
            prompt = f"Question {number % config.prompts}"
            yield Case(Data(prompt=prompt, number=number, image=config.image), config.task)
