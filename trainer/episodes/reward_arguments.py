"""Build the arguments with which a reward function scores each episode of a batch."""

from collections.abc import Collection, Mapping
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
        examples: Mapping[int, Example],
        tokenizer: Tokenizer,
        config: RewardConfig,
        wanted: Collection[str],
        steps: tuple[int, int],
    ) -> None:
        """`wanted` names the arguments that the function takes, and `steps` are those done, and
        all."""
        self._batch, self._examples, self._tokenizer = batch, examples, tokenizer
        self._config, self._wanted, self._steps = config, wanted, steps
        self._offsets, self._groups = batch.offsets, batch.groups.tolist()
        self._prompt_texts: dict[int, tuple[str, str]] = {}

    def example(self, row: int) -> Example:
        return self._examples[self._groups[row]]

    def of(self, row: int) -> Sample:
        """Return the arguments for one row of the batch."""
        batch, example, own = self._batch, self.example(row), slice(*self._offsets[row : row + 2])
        prefix, opening = self._from_prompt(self._groups[row])
        info: dict[str, Any] = {"response_length": int(batch.mask[own].sum())}
        if batch.traces is None:
            trace = Trace(
                messages=[{"role": "assistant", "content": batch.texts[row]}], sampled=[0]
            )
        else:
            trace = batch.traces[row]
            info = (
                trace.extra_fields
                | info
                | {"num_turns": trace.turns, "tool_rewards": trace.tool_rewards}
            )
            info |= {"turn_scores": trace.turn_rewards} if trace.turn_rewards else {}
        opening = opening if trace.opening is None else trace.opening
        if not self._config.is_custom:
            text = written_text(
                [trace.messages[index]["content"] for index in trace.sampled], opening
            )
        else:
            text = prefix + batch.texts[row]
        sample = example.reward_arguments(text, **info)
        if "response_ids" in self._wanted:
            sample["response_ids"] = batch.token_ids[own][batch.mask[own]].tolist()
        if "trl" in self._wanted:
            sample["trl"] = example.trl_arguments(
                trace.messages[min(trace.sampled, default=0) :], text, self._steps
            )
            sample["trl"]["environment"] = trace.extra_fields.get("environment")
        if "messages" in self._wanted:
            parsed = [
                as_message(message, opening) if index in trace.sampled else message
                for index, message in enumerate(trace.messages)
            ]
            sample["messages"] = parsed if trace.is_restarted else [*example.messages, *parsed]
        return sample

    def _from_prompt(self, group_id: int) -> tuple[str, str]:
        """Return the text to put before a response, and the tags with which the prompt has begun
        that."""
        if group_id not in self._prompt_texts:
            decode = self._tokenizer.backend.decode
            token_ids = self._batch.prompts[group_id].token_ids
            prefix = decode(token_ids) if self._config.custom_reward_function.prepend_prompt else ""
            self._prompt_texts[group_id] = (
                prefix,
                opened_tags(decode(token_ids[-PROMPT_END_TOKENS:])),
            )
        return self._prompt_texts[group_id]


def made_up_sample(example: Example) -> Sample:
    """Return the arguments for a response that gives the row's answer in the usual forms."""
    text = f"A trial. The answer is \\boxed{{{example.ground_truth}}}.\n#### {example.ground_truth}"
    trl_arguments = example.trl_arguments([{"role": "assistant", "content": text}], text)
    return example.reward_arguments(text, response_length=3) | {
        "trl": trl_arguments,
        "response_ids": [11, 12, 13],
    }
