"""Arrays as the protocol carries them: dense or sparse, in protobuf or in JSON."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tinker.proto import tinker_public_pb2 as pb

from config.errors import UserError
from tandem_internal.session_values import Array

DTYPES = {pb.DTYPE_FLOAT32: np.float32, pb.DTYPE_INT64: np.int64, pb.DTYPE_INT32: np.int32}
ONLY_TEXT = "This server takes only text, not a chunk of type {}. Send tokens alone."


@dataclass(frozen=True)
class Tensor:
    """An array of one or two dimensions. Its shape is known before it takes any memory."""

    name: str
    shape: tuple[int, ...]
    values: Array
    row_starts: Array | None = None
    columns: Array | None = None
    """With `row_starts`, where the values of a sparse (CSR) tensor lie."""

    def __post_init__(self) -> None:
        if len(self.shape) not in (1, 2) or min(self.shape) < 1:
            raise UserError(f"{self.name} has the shape {self.shape!r:.60}. Send (N,) or (N, K).")
        if not self._fits_shape():
            raise UserError(f"The values or indices of {self.name} do not fit {self.shape}.")
        if not np.isfinite(self.values).all():
            raise UserError(f"{self.name} has a NaN or an infinite value. Send finite numbers.")

    @classmethod
    def of_proto(cls, name: str, message: pb.Tensor) -> "Tensor":
        if message.dtype not in DTYPES:
            raise UserError(f"{name} must be float32 or int64.")
        dtype, sparse = DTYPES[message.dtype], message.sparse_csr
        if not message.HasField("sparse_csr"):
            values = array_of(name, message.dense, dtype)
            return cls(name, tuple(message.shape) or values.shape, values)
        starts = array_of(name, sparse.crow_indices, np.int64)
        columns = array_of(name, sparse.col_indices, np.int64)
        values = array_of(name, sparse.values, dtype)
        return cls(name, tuple(message.shape), values, starts, columns)

    @classmethod
    def of_json_ids(cls, name: str, message: Any) -> "Tensor":
        values, shape = whole_numbers(name, message.data), tuple(message.shape or ())
        if message.sparse_crow_indices is None:
            return cls(name, shape, values)
        starts = whole_numbers(name, message.sparse_crow_indices)
        return cls(name, shape, values, starts, whole_numbers(name, message.sparse_col_indices))

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def dense(self, padding: int = 0) -> Array:
        if self.row_starts is None:
            return self.values.reshape(self.shape)
        dense = np.full(self.shape, padding, dtype=self.values.dtype)
        dense[self._cells()] = self.values
        return dense

    def in_its_layout(self, dense: Array) -> pb.Tensor:
        """Return float values of the same shape as a message, which is sparse if this tensor is."""
        message = pb.Tensor(dtype=pb.DTYPE_FLOAT32, shape=self.shape)
        if self.row_starts is None or self.columns is None:
            message.dense = float_bytes(dense)
        else:
            message.sparse_csr.values = float_bytes(dense[self._cells()])
            message.sparse_csr.crow_indices = self.row_starts.tobytes()
            message.sparse_csr.col_indices = self.columns.tobytes()
        return message

    def _cells(self) -> tuple[Array, Array]:
        assert self.row_starts is not None and self.columns is not None
        return np.repeat(np.arange(self.shape[0]), np.diff(self.row_starts)), self.columns

    def _fits_shape(self) -> bool:
        starts, columns = self.row_starts, self.columns
        if starts is None or columns is None:
            return self.values.size == math.prod(self.shape)
        return bool(
            len(self.shape) == 2
            and len(starts) == self.shape[0] + 1
            and starts[0] == 0
            and starts[-1] == len(columns) == len(self.values)
            and (starts[:-1] <= starts[1:]).all()
            and ((columns >= 0) & (columns < self.shape[1])).all()
        )


def array_of(name: str, data: bytes, dtype: type) -> Array:
    if len(data) % np.dtype(dtype).itemsize:
        raise UserError(f"The bytes of {name} are no whole number of values.")
    return np.frombuffer(data, dtype=dtype)


def whole_numbers(name: str, given: Any) -> Array:
    values = np.array(given)
    if values.ndim != 1 or (values.size and values.dtype.kind != "i"):
        raise UserError(f"{name} must be a list of whole numbers that fit in int64.")
    return values.astype(np.int64)


def float_bytes(values: Array) -> bytes:
    return np.asarray(values, dtype=np.float32).tobytes()


def int_bytes(values: Any) -> bytes:
    return np.asarray(values, dtype=np.int32).tobytes()
