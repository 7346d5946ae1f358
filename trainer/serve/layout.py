"""Turn datums into a session's rows, and the rows' log-probs back into those of the datums.

A datum gets a log-prob at every position, so its row has only the first token as its prompt. Where
several datums begin alike and their loss ignores that beginning, it becomes their shared prompt,
and one more row gives its log-probs to all of them.
"""

from collections import Counter
from itertools import groupby

import numpy as np
from tinker.proto import tinker_public_pb2 as pb

from tandem_internal.session_values import Array, Output, Row
from trainer.serve.datums import Datum
from trainer.serve.tensors import float_bytes
from workers.batching.prefix_tree import FEWEST_SHARED_TOKENS

SAYS_NOTHING_OF_LOSS = ("sampler_top_ids", "sampler_top_log_probs")


class Layout:
    """The rows of one pass."""

    def __init__(self, datums: list[Datum]) -> None:
        self.rows: list[Row] = []
        self._shapes = [datum.targets.shape for datum in datums]
        self._parts: list[list[int]] = []
        """For each datum, the rows that hold its positions."""
        self._width = max((shape[1] for shape in self._shapes if len(shape) == 2), default=0)
        self._lists_targets = bool(self._width) or not all(map(_is_shifted, datums))
        beginnings = list(map(_beginning, datums))
        counts = Counter(beginnings)
        shared_rows: dict[tuple[int, bytes], int] = {}
        for datum, beginning in zip(datums, beginnings, strict=True):
            start, parts = 0, []
            if counts[beginning] > 1 and beginning[0] >= FEWEST_SHARED_TOKENS:
                start = beginning[0]
                if beginning not in shared_rows:
                    shared_rows[beginning] = self._add_row(datum, 0, start)
                parts.append(shared_rows[beginning])
            self._parts.append([*parts, self._add_row(datum, start, len(datum.inputs))])

    def answer(self, output: Output) -> pb.ForwardBackwardOutput:
        assert output.loss is not None
        answer = pb.ForwardBackwardOutput(metrics={"loss:sum": output.loss})
        # The arrays of one record have the same width.
        for trailing, arrays in groupby(self._log_probs(output), lambda one: one.shape[1:]):
            data = list(map(float_bytes, arrays))
            offsets = np.cumsum([0, *map(len, data)], dtype=np.int64)
            tensor = pb.BatchedTensor(
                data=b"".join(data),
                offsets=offsets.tobytes(),
                dtype=pb.DTYPE_FLOAT32,
                trailing_shape=trailing,
            )
            answer.loss_fn_outputs.add(num_datums=len(data), fields={"logprobs": tensor})
        return answer

    def _log_probs(self, output: Output) -> list[Array]:
        arrays = []
        for parts, shape in zip(self._parts, self._shapes, strict=True):
            padded = np.concatenate([output.log_probs[row] for row in parts])
            if self._width:
                padded = padded[:, : shape[1]] if len(shape) == 2 else padded[:, 0]
            arrays.append(padded)
        return arrays

    def _add_row(self, datum: Datum, start: int, end: int) -> int:
        """Add the row that scores a datum's positions from `start` to `end`."""
        tokens = np.append(datum.inputs, datum.targets[-1].flat[0])
        columns = datum.columns | ({"targets": datum.targets} if self._lists_targets else {})
        own = {name: self._padded(values[start:end]) for name, values in columns.items()}
        self.rows.append(Row(tokens[: start + 1], tokens[start + 1 : end + 1], **own))
        return len(self.rows) - 1

    def _padded(self, values: Array) -> Array:
        """Return a column at the width of the pass. The added targets have no weight."""
        if not self._width:
            return values
        table = values.reshape(len(values), -1)
        return np.pad(table, [(0, 0), (0, self._width - table.shape[1])])


def _is_shifted(datum: Datum) -> bool:
    return np.array_equal(datum.inputs[1:], datum.targets[:-1])


def _beginning(datum: Datum) -> tuple[int, bytes]:
    """Return how many positions come before the first with a loss, and all that they depend on."""
    has_loss = np.zeros(len(datum.inputs), dtype=bool)
    has_loss[-1] = True  # A row needs a response.
    for name, values in datum.columns.items():
        if name not in SAYS_NOTHING_OF_LOSS:
            has_loss |= values.reshape(len(values), -1).any(axis=1)
    length = int(has_loss.argmax())
    targets = datum.targets[:length].astype(np.int32)
    return length, datum.inputs[: length + 1].tobytes() + targets.tobytes()
