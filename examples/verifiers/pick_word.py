"""An ordinary environment of the library verifiers: name the one word of a kind in a list."""

import random
import re
from collections.abc import Iterator

import verifiers.v1 as vf

__all__ = ["PickWordTaskset"]

KINDS = {
    "animal": "dog cat horse cow sheep lion tiger rabbit mouse bear wolf monkey",
    "fruit": "apple banana grape lemon cherry peach pear mango plum melon",
    "color": "red blue green yellow purple pink brown black white gray",
    "country": "France Japan Brazil Canada Egypt India Italy Spain China Mexico",
    "vehicle": "car bus truck train bicycle boat airplane tractor taxi van",
}


class PickWordData(vf.TaskData):
    words: list[str]
    answer: str


class PickWordTask(vf.Task[PickWordData]):
    def _named(self, trace: vf.Trace) -> set[str]:
        written = re.findall(r"[a-z]+", trace.last_reply.lower())
        return {word for word in self.data.words if word.lower() in written}

    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        """The reply names the right word, and no other of the list."""
        return float(self._named(trace) == {self.data.answer})

    @vf.metric
    async def words_named(self, trace: vf.Trace) -> float:
        return len(self._named(trace))


class PickWordConfig(vf.TasksetConfig):
    num_words: int = 3
    """The length of each list, at most 5."""
    seed: int = 0


class PickWordTaskset(vf.Taskset[PickWordTask, PickWordConfig]):
    INFINITE = True

    def load(self) -> Iterator[PickWordTask]:
        draw = random.Random(self.config.seed)
        while True:
            kinds = draw.sample(list(KINDS), self.config.num_words)
            words = [draw.choice(KINDS[kind].split()) for kind in kinds]
            kind, answer = draw.choice(list(zip(kinds, words, strict=True)))
            prompt = f"Words: {', '.join(words)}. Which of these words is the {kind}?"
            data = PickWordData(prompt=prompt, words=words, answer=answer)
            yield PickWordTask(data, self.config.task)
