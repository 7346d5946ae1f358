"""Build the arguments with which a reward function scores each episode of a batch."""

from collections.abc import Collection
from typing import Any

from config.schema import RewardConfig
from reward.function import Sample
from rollout.batch import Batch
from rollout.chat.trace import Trace
from rollout.replies import PROMPT_END_TOKENS, as_message, opened_tags, written_text
from rollout.tokenizer import Tokenizer
from trainer.data.examples import Example


class RewardArguments:
    """The arguments for a batch.

    A user's function gets the whole response, and a built-in scorer the model's part.
    """

    def __init__(
        self,
        batch: Batch,
        examples: list[Example],
        tokenizer: Tokenizer,
        config: RewardConfig,
        wanted: Collection[str],
        steps: tuple[int, int],
    ) -> None:
        """`wanted` names the function's arguments, and `steps` are those done, and all."""
        self.examples = examples
        """The example of each row."""
        self._batch = batch
        self._tokenizer = tokenizer
        self._config = config
        self._wanted = wanted
        self._steps = steps
        self._offsets, self._groups = batch.offsets, batch.groups.tolist()
        self._prompt_texts: dict[int, tuple[str, str]] = {}

    def of(self, row: int) -> Sample:
        """Return the arguments for one row of the batch."""
        batch, example = self._batch, self.examples[row]
        own = slice(*self._offsets[row : row + 2])
        prefix, opening = self._from_prompt(self._groups[row])
        info: dict[str, Any] = {"response_length": int(batch.mask[own].sum())}
        if batch.traces is None:
            trace = Trace(
                messages=[{"role": "assistant", "content": batch.texts[row]}], sampled=[0]
            )
        else:
            trace = batch.traces[row]
            info |= {"num_turns": trace.turns, "tool_rewards": trace.tool_rewards}
            info |= {"turn_scores": trace.turn_rewards} if trace.turn_rewards else {}
            info = trace.extra_fields | info
        opening = opening if trace.opening is None else trace.opening
        if self._config.is_custom:
            text = prefix + batch.texts[row]
        else:
            replies = [trace.messages[index]["content"] for index in trace.sampled]
            text = written_text(replies, opening)
        sample = example.reward_arguments(text, **info)
        if "response_ids" in self._wanted:
            sample["response_ids"] = batch.token_ids[own][batch.mask[own]].tolist()
        if "trl" in self._wanted:
            completion = trace.messages[min(trace.sampled, default=0) :]
            sample["trl"] = example.trl_arguments(completion, text, self._steps)
            sample["trl"]["environment"] = trace.extra_fields.get("environment")
        if "messages" in self._wanted:
            parsed = [
                as_message(message, opening) if index in trace.sampled else message
                for index, message in enumerate(trace.messages)
            ]
            sample["messages"] = parsed if trace.is_restarted else [*example.messages, *parsed]
        return sample

    def _from_prompt(self, group_id: int) -> tuple[str, str]:
        """Return the text to put before a response, and the tags that the prompt has opened."""
        if group_id not in self._prompt_texts:
            decode = self._tokenizer.backend.decode
            token_ids = self._batch.prompts[group_id].token_ids
            prefix = decode(token_ids) if self._config.custom_reward_function.prepend_prompt else ""
            opening = opened_tags(decode(token_ids[-PROMPT_END_TOKENS:]))
            self._prompt_texts[group_id] = prefix, opening
        return self._prompt_texts[group_id]


def made_up_sample(example: Example) -> Sample:
    """Return the arguments for a response that gives the row's answer in the usual forms."""
    text = f"A trial. The answer is \\boxed{{{example.ground_truth}}}.\n#### {example.ground_truth}"
    trl_arguments = example.trl_arguments([{"role": "assistant", "content": text}], text)
    optional = {"trl": trl_arguments, "response_ids": [11, 12, 13]}
    return example.reward_arguments(text, response_length=3) | optional
