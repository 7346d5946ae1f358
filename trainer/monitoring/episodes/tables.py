"""Give records of episodes the fixed column types of an Arrow table.

What has no fixed type, such as a tool's schema or arguments, is JSON text.
"""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from trainer.monitoring.episodes.fields import Record

TEXT, INTEGER, NUMBER = pa.string(), pa.int64(), pa.float64()
FUNCTION = pa.struct({"name": TEXT, "arguments": TEXT})
MESSAGE = pa.struct(
    {
        "role": TEXT,
        "content": TEXT,
        "reasoning_content": TEXT,
        "tool_calls": pa.list_(pa.struct({"id": TEXT, "type": TEXT, "function": FUNCTION})),
        "tool_call_id": TEXT,
        "name": TEXT,
        "weight": INTEGER,
    }
)
MESSAGES = pa.list_(MESSAGE)
EXCHANGE = pa.struct(
    {
        "parent": INTEGER,
        "kept": INTEGER,
        "messages": MESSAGES,
        "tools": TEXT,
        "reply": MESSAGE,
        "text": TEXT,
        "finish": TEXT,
        "branch": INTEGER,
        "prompt_tokens": INTEGER,
        "sampled_tokens": INTEGER,
        "reward": NUMBER,
    }
)
SEGMENT = pa.struct(
    {
        "context": TEXT,
        "pieces": pa.list_(TEXT),
        "log_probs": pa.list_(pa.float32()),
        "trained": pa.list_(pa.int8()),
    }
)
ORIGIN = {
    "step": INTEGER,
    "environment": TEXT,
    "data_source": TEXT,
    "row": INTEGER,
    "group": INTEGER,
}
EPISODES = pa.schema(
    ORIGIN
    | {
        "sample": INTEGER,
        "reward": NUMBER,
        "advantage": NUMBER,
        "input": TEXT,
        "output": TEXT,
        "gts": TEXT,
        "kept": pa.list_(TEXT),
        "split": TEXT,
        "place": TEXT,
        "group_size": INTEGER,
        "score": NUMBER,
        "terms": pa.list_(pa.struct({"name": TEXT, "score": NUMBER, "weight": NUMBER})),
        "fields": TEXT,
        "failure": TEXT,
        "failure_kind": TEXT,
        "tokens": INTEGER,
        "trained_tokens": INTEGER,
        "was_cut": pa.bool_(),
        "messages": MESSAGES,
        "tools": TEXT,
        "exchanges": pa.list_(EXCHANGE),
        "branches": pa.list_(pa.struct({"request": INTEGER, "cause": TEXT})),
        "segments": pa.list_(SEGMENT),
    }
)
SFT_ROWS = pa.schema({"messages": MESSAGES, "tools": TEXT, "reward": NUMBER} | ORIGIN)
PREFERENCE_ROWS = pa.schema(
    {"prompt": MESSAGES, "chosen": MESSAGES, "rejected": MESSAGES, "tools": TEXT}
    | {"chosen_reward": NUMBER, "rejected_reward": NUMBER}
    | ORIGIN
)


def table_of(records: Iterable[Record], schema: pa.Schema) -> pa.Table:
    row_type = pa.struct(list(schema))
    # A row without tools has null, since a chat template may tell that from an empty list.
    rows = [_as_type(one | {"tools": one["tools"] or None}, row_type) for one in records]
    try:
        return pa.Table.from_pylist(rows, schema)
    except UnicodeEncodeError:  # JSON can carry a lone surrogate, and Arrow cannot.
        encoded = json.dumps(rows, ensure_ascii=False).encode(errors="replace")
        return pa.Table.from_pylist(json.loads(encoded), schema)


def _as_type(value: Any, kind: pa.DataType) -> Any:
    if value is None or kind == SEGMENT:  # A segment has its types already, and is long.
        return value
    if pa.types.is_struct(kind):
        return {field.name: _as_type(value.get(field.name), field.type) for field in kind}
    if pa.types.is_list(kind):
        return [_as_type(item, kind.value_type) for item in value]
    if kind == TEXT and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return value
