"""Build the arguments with which a reward function scores each episode of a batch."""

from collections.abc import Collection
from typing import Any

from config.schema import RewardConfig
from reward.function import Sample
from rollout.agents.trace import Trace
from rollout.batch import Batch
from rollout.replies import PROMPT_END_TOKENS, as_message, opened_tags, written_text
from rollout.tokenizer import Tokenizer
from trainer.data.examples import Example


class RewardArguments:
    """The arguments for a batch. A user's function gets the whole response, and a built-in scorer the model's part."""

    def __init__(
        self, batch: Batch, tokenizer: Tokenizer, config: RewardConfig, wanted: Collection[str], steps: tuple[int, int]
    ) -> None:
        """`wanted` names the arguments that the function takes, and `steps` are those done, and all."""
        self._batch, self._lengths, self._wanted, self._steps = batch, batch.response_lengths, wanted, steps
        self._offsets = batch.offsets
        self._groups = batch.groups.tolist()
        self._is_built_in = not config.is_custom
        self._openings: dict[int, str] = {}
        self._prefixes = dict.fromkeys(batch.prompts, "")
        for group_id, prompt in batch.prompts.items():
            self._openings[group_id] = opened_tags(tokenizer.backend.decode(prompt.token_ids[-PROMPT_END_TOKENS:]))
            if config.custom_reward_function.prepend_prompt:
                self._prefixes[group_id] = tokenizer.backend.decode(prompt.token_ids)

    def of(self, row: int, example: Example) -> Sample:
        """Return the arguments for one row of the batch."""
        batch, group_id = self._batch, self._groups[row]
        info: dict[str, Any] = {"response_length": int(self._lengths[row])}
        if batch.traces is None:
            trace = Trace(messages=[{"role": "assistant", "content": batch.texts[row]}], sampled=[0])
        else:
            trace = batch.traces[row]
            info = trace.extra_fields | info | {"num_turns": trace.turns, "tool_rewards": trace.tool_rewards}
            info |= {"turn_scores": trace.turn_rewards} if trace.turn_rewards else {}
        opening = self._openings[group_id] if trace.opening is None else trace.opening
        if self._is_built_in:
            text = written_text([trace.messages[index]["content"] for index in trace.sampled], opening)
        else:
            text = self._prefixes[group_id] + batch.texts[row]
        sample = example.reward_arguments(text, **info)
        if "response_ids" in self._wanted:
            own = slice(*self._offsets[row : row + 2])
            sample["response_ids"] = batch.token_ids[own][batch.mask[own]].tolist()
        if "trl" in self._wanted:
            sample["trl"] = example.trl_arguments(trace.messages[min(trace.sampled, default=0) :], text, self._steps)
        if "messages" in self._wanted:
            parsed = [
                as_message(message, opening) if index in trace.sampled else message
                for index, message in enumerate(trace.messages)
            ]
            sample["messages"] = parsed if trace.is_restarted else [*example.messages, *parsed]
        return sample
