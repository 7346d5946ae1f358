"""Describe episodes as records of JSON's values, without secrets."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from config.schema import Config
from config.secrets import KnownSecrets
from rollout.batch import SAMPLE_BITS, Batch, Finish, Prompt
from rollout.replies import PROMPT_END_TOKENS, opened_tags
from tandem_internal.json_values import to_json_value
from trainer.data.mixed_rows import MixedRows
from trainer.monitoring.episodes.fields import OWN_FIELDS, Record
from trainer.monitoring.episodes.segments import Pieces, segments_of
from trainer.monitoring.episodes.terms import terms_of
from trainer.monitoring.episodes.transcripts import last_conversation, output_contexts, single_turn


class Describer:
    """The maker of the records of one split's episodes."""

    def __init__(self, rows: MixedRows, config: Config) -> None:
        self.rows = rows
        self._configs = config.by_environment

    def records(
        self,
        batch: Batch,
        trained: Batch | None = None,
        longest_field: int | None = None,
        **common: Any,
    ) -> Iterator[Record]:
        """Yield each episode of whole groups, with `common` added.

        `trained` holds the rows that have advantages. A ground truth or a reward's field is
        shortened to `longest_field` characters.
        """
        secrets = KnownSecrets()

        def harmless(value: Any, limit: int | None = None) -> Any:
            # Secrets are hidden before a text is shortened, which could leave half of one.
            return shortened(secrets.hide(to_json_value(value)), limit)

        origins = {key: harmless(self._origin(one)) for key, one in batch.prompts.items()}
        for origin in origins.values():
            origin["gts"] = shortened(origin["gts"], longest_field)
        rows = zip(
            batch.groups.tolist(),
            self._outcomes(batch, _mean_advantages(trained, batch)),
            self._conversations(batch),
            segments_of(batch, self.rows.tokenizer, self._pieces, secrets),
            strict=True,
        )
        for row, (group_id, outcome, conversation, segments) in enumerate(rows):
            fields = {
                harmless(f"reward/{name}" if name in OWN_FIELDS else name): harmless(
                    value, longest_field
                )
                for name, value in ({"score": batch.scores[row]} | _fields(batch, row)).items()
            }
            described = origins[group_id] | harmless(outcome | conversation)
            yield fields | common | described | {"segments": segments}

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self.rows.tokenizer)

    def _origin(self, prompt: Prompt) -> Record:
        """Return where a group has come from."""
        prompts = self.rows.of(prompt)
        example = prompts[prompt.row]
        return ({"environment": prompt.environment} if prompt.environment else {}) | {
            "gts": example.ground_truth,
            "data_source": example.data_source,
            "row": prompts.row_in_data(prompt.row),
            "place": example.location,
            "group": prompt.group_id,
        }

    def _outcomes(self, batch: Batch, advantages: Mapping[int, float]) -> Iterator[Record]:
        """Yield how each episode was rewarded, and how much of it is trained."""
        sampled, trained = batch.row_sums(batch.sampled), batch.row_sums(batch.mask)
        sizes = Counter(batch.groups.tolist())
        for row, episode_id in enumerate(batch.ids.tolist()):
            group_id, sample = divmod(episode_id, 2**SAMPLE_BITS)
            config = self._configs[batch.prompts[group_id].environment].reward
            reward = float(batch.scores[row])
            trace = None if batch.traces is None else batch.traces[row]
            yield {
                "sample": sample,
                "group_size": sizes[group_id],
                "reward": reward,
                "terms": terms_of(reward, {"score": reward} | _fields(batch, row), trace, config),
                "advantage": advantages.get(episode_id),
                "tokens": int(sampled[row]),
                "trained_tokens": int(trained[row]),
                "was_cut": bool(batch.finish[row] == Finish.LENGTH),
            }

    def _conversations(self, batch: Batch) -> Iterator[Record]:
        """Yield what was said in each episode."""
        tokenizer = self.rows.tokenizer
        examples = {key: self.rows.of(one)[one.row] for key, one in batch.prompts.items()}
        decoded: dict[bytes, tuple[str, str]] = {}  # A group's rows mostly share their context.
        rows = zip(batch.groups.tolist(), output_contexts(batch), strict=True)
        for row, (group_id, context) in enumerate(rows):
            if (key := context.tobytes()) not in decoded:
                opening = opened_tags(tokenizer.backend.decode(context[-PROMPT_END_TOKENS:]))
                decoded[key] = tokenizer.decode([context])[0], opening
            text, opening = decoded[key]
            texts = {"input": text, "output": batch.texts[row]}
            trace = None if batch.traces is None else batch.traces[row]
            if trace and trace.exchanges:
                history = {"exchanges": trace.exchanges, "branches": trace.branches}
                yield texts | last_conversation(trace) | history
            elif trace and not trace.replies:  # The model has seen nothing.
                yield texts | {"input": "", "messages": [], "exchanges": [], "branches": []}
            else:
                encoder = self.rows.of(batch.prompts[group_id]).encoder
                asked = encoder.with_system_prompt(examples[group_id].messages)
                yield texts | single_turn(asked, batch.texts[row], opening)


def _fields(batch: Batch, row: int) -> dict[str, Any]:
    """Return what the rewards have said of a row."""
    return {name: column[row] for name, column in batch.extras.items() if column[row] is not None}


def _mean_advantages(trained: Batch | None, wanted: Batch) -> dict[int, float]:
    """Return the mean advantage of each wanted row's trained tokens, by the row's id."""
    if trained is None:
        return {}
    rows = trained.only("advantages").where(np.isin(trained.ids, wanted.ids))
    means = rows.row_sums(rows.advantages * rows.mask) / np.maximum(rows.row_sums(rows.mask), 1)
    return dict(zip(rows.ids.tolist(), means.tolist(), strict=True))


def shortened(value: Any, limit: int | None) -> Any:
    """Cut the middle out of a value whose text is over the limit. Its end often matters most."""
    if limit is None or isinstance(value, int | float | None):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= limit:
        return value
    return f"{text[: limit // 2]}[... {len(text) - limit:,} characters ...]{text[-limit // 2 :]}"
