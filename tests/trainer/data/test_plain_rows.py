"""Checking columns with Arrow gives the examples, identities and errors of parsing each row."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from config.errors import UserError
from rollout.tokenizer import Tokenizer
from tests.support.launches import MODEL, ROLLOUT, config_with, verl_row, write_parquet
from tests.support.models import CHAT_TEMPLATE, write_chat_model
from trainer.data import blocks, columnar, prompts, row_file, splits
from trainer.data.blocks import python_values, readable
from trainer.data.column_json import joined, json_of
from trainer.data.encoding import PromptEncoder
from trainer.data.examples import read_example
from trainer.data.files import read_parts
from trainer.data.headers import Headers
from trainer.data.identity import as_json
from trainer.data.plain_rows import PlainRowCheck
from trainer.data.store import ExampleStore
from trainer.data.template_fit import TemplateFit

NO_SYSTEM = CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
TEXT = st.text('ab "\\\n\t\0\x7fé😀', max_size=4)
STORED = (
    '[{"role": "user", "content": "x"}]',
    '[{"name": "A", "role": "user", "content": "x"}]',
    ' [ {"role": ',
)
ODD_TEXTS = [
    "",
    " \n",
    "\u3000\x85\x1c",
    "<image>",
    *STORED,
    "x" * 9000,
    "User: a\nAssistant:",
    None,
]
LEAVES = [
    (pa.string(), TEXT),
    (pa.large_string(), TEXT),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.bool_(), st.booleans()),
    (pa.null(), st.none()),
    (pa.float32(), st.floats(width=32)),
    (pa.float64(), st.floats()),
    (pa.binary(), st.binary(max_size=3)),
    (pa.timestamp("ns"), st.integers(0, 2**62)),
    (pa.date32(), st.sampled_from([datetime.date(2024, 2, 29)] * 9 + [2**30])),
    (pa.decimal128(5, 2), st.just(decimal.Decimal("1.50"))),
]


def mostly(usual, odd):
    return st.integers(0, 11).flatmap(lambda number: odd if number == 7 else usual)


def struct(**fields):
    values = st.fixed_dictionaries(
        {name: mostly(values, st.none()) for name, (_, values) in fields.items()}
    )
    return pa.struct({name: kind for name, (kind, _) in fields.items()}), values


def list_of(item, kind=pa.list_, min_size=0):
    items = mostly(item[1], st.none())
    return kind(item[0]), mostly(st.lists(items, min_size=min_size, max_size=2), st.just([]))


# A column is a pair of a type and a strategy for its values.
ANY_COLUMN = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: inner.map(list_of) | st.builds(struct, a=inner, **{'é"': inner}),
    max_leaves=3,
)
CONTENT = pa.string(), mostly(TEXT.map("q{}".format), st.sampled_from(ODD_TEXTS))
ROLE = (
    pa.string(),
    mostly(
        st.sampled_from(["user", "user", "system", "assistant"]), st.sampled_from(["Human", "x"])
    ),
)
RARE_TEXT = pa.string(), mostly(st.sampled_from([None, ""]), st.just("x"))
TRUTH = st.just((pa.string(), mostly(st.just("1"), st.just("")))) | ANY_COLUMN
SOURCES = st.sampled_from(["a", "b"])
STYLE = st.just((pa.string(), mostly(st.sampled_from(["rule", "other"]), st.just("model"))))
PROMPTS = [
    CONTENT,
    list_of(struct(role=ROLE, content=CONTENT), min_size=1),
    list_of(struct(content=(pa.large_string(), CONTENT[1]), role=ROLE), pa.large_list, min_size=1),
    list_of(
        struct(
            role=ROLE, tool_calls=(pa.string(), mostly(st.none(), st.just("?"))), content=CONTENT
        ),
        min_size=1,
    ),
]
COLUMNS = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from(PROMPTS),
        "reward_model": mostly(st.builds(struct, style=STYLE, ground_truth=TRUTH), ANY_COLUMN),
        "answer": TRUTH,
    },
    optional={
        "data_source": mostly(
            st.sampled_from(
                [(pa.string(), SOURCES), (pa.dictionary(pa.int8(), pa.string()), SOURCES)]
            ),
            ANY_COLUMN,
        ),
        "extra_info": mostly(
            st.builds(struct, answer=ANY_COLUMN, tool_selection=st.just(RARE_TEXT)), ANY_COLUMN
        ),
        "images": st.just((pa.list_(pa.string()), mostly(st.just([]), st.just(["missing.png"])))),
        "videos": st.just(RARE_TEXT),
        "system": st.just(RARE_TEXT),
        "agent_name": st.just(
            (pa.string(), mostly(st.just("single_turn_agent"), st.just("tool_agent") | TEXT))
        ),
    },
)
LAUNCHES = {
    "defaults": [],
    "own reward": ["custom_reward_function.path=reward.py"],
    "answer key": ["data.answer_key=answer", "data.system_prompt=Be brief."],
    "reward model": ["reward_model.enable=true", "reward_model.model.path=judge"],
    "tools": [
        f"{ROLLOUT}.multi_turn.enable=true",
        f"{ROLLOUT}.multi_turn.function_tool_path=tools.py",
    ],
    "tight limits": ["data.max_row_depth=3", "data.max_row_bytes=9000"],
    "images, and no system role": [f"{MODEL}.custom_chat_template={NO_SYSTEM!r}"],
}


def odd_tables():
    """Yield, for each reason to look closer at a row, a table where only the third has it."""
    user = {"role": "user", "content": "q"}
    usual = verl_row("q", index=1) | {"answer": "1"}
    cells = [
        *(("prompt", "q", text) for text in ODD_TEXTS),
        *(("prompt", [user], [user | {"content": text}]) for text in ODD_TEXTS),
        *(
            ("prompt", [user], [user | odd])
            for odd in ({"name": "Ann"}, {"tool_calls": "?"}, {"role": "Human"})
        ),
        ("agent_name", "tool_agent", "other"),
        ("agent_name", "single_turn_agent", "tool_agent"),
        ("Agent_Name", None, "other"),
        ("System ", None, "Be brief."),
        ("Data_Source", "a", "b"),
        *(("answer", "1", text) for text in (" ", "\u3000\x1c", "\0")),
        *(
            ("reward_model", usual["reward_model"], odd)
            for odd in ({"style": "model"}, {"ground_truth": " "})
        ),
        ("reward_model", usual["reward_model"], {"style": "rule-math", "ground_truth": "1"}),
        ("deep", None, [[{"a": 1}]]),
    ]
    for name, plain, odd in cells:
        yield pa.Table.from_pylist([usual | {name: value} for value in (plain, plain, odd, plain)])
    days = pa.StructArray.from_arrays([pa.array([0, 0, 2**30, 0], pa.date32())], ["day"])
    yield (
        pa.Table.from_pylist([usual] * 4)
        .drop_columns("reward_model")
        .append_column("reward_model", days)
    )


@st.composite
def tables(draw):
    columns, count = draw(COLUMNS), draw(st.integers(4, 10))
    arrays = {
        name: pa.array([draw(mostly(values, st.none())) for _ in range(count)], kind)
        for name, (kind, values) in columns.items()
    }
    return pa.table(arrays)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("plain_rows"))


def load(model, file, *overrides):
    config = config_with(
        f"{MODEL}.path={model}", f"data.train_files={file}", "data.val_files=[]", *overrides
    )
    return splits.load_splits(config, Tokenizer(model, config.model))[0]


@given(st.data(), ANY_COLUMN)
def test_a_column_has_the_json_of_its_values(data, column):
    kind, values = column
    column = readable(
        pa.array(data.draw(st.lists(mostly(values, st.none()), min_size=2, max_size=5)), kind)[1:]
    )
    try:
        expected = list(map(as_json, python_values(column)))
    except OverflowError:
        return
    assert joined(json_of(column)).to_pylist() == expected


@pytest.mark.parametrize("launch", LAUNCHES)
def test_arrow_agrees_with_parsing_every_row(tmp_path, model, monkeypatch, launch):
    monkeypatch.setattr(columnar, "BATCH_ROWS", 3)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1500)
    monkeypatch.setattr(row_file, "RECORD_BYTES", 400)
    config, accepts_images = config_with(*LAUNCHES[launch]), "images" in launch
    fit = TemplateFit(PromptEncoder(config.data, Tokenizer(model, config.model)))
    file, parsed, skipped = tmp_path / "answer=0" / "level=1" / "rows.parquet", [], []
    file.parent.mkdir(parents=True)

    def read(location, row):
        parsed.append(location)
        row = Headers(config.data).renamed(row)
        return fit.fitted(read_example(location, row, config, accepts_images), row)

    def outcome(check):
        parsed.clear()
        try:
            store = ExampleStore(
                [read_parts(file, config.data, lambda _: None)], config.data, read, check
            )
        except UserError as error:
            return error.problems
        skipped.append(len(store) - len(parsed))
        examples = store.take(range(len(store)))
        assert repr(examples) == repr([store[row] for row in range(len(store))])
        known = (
            store.sources,
            store.styles,
            list(store.first_location_of_source.items()),
            store.has_images,
        )
        return repr(examples), store.identities.tolist(), store.prompt_bytes, known

    def agree(table):
        # One bad row hides all that the good ones give, so those are compared again without the bad
        # ones.
        for _ in range(2):
            pq.write_table(table, file, row_group_size=7)
            expected = outcome(None)
            assert outcome(PlainRowCheck(config, fit, accepts_images)) == expected
            table = table.filter(
                [f", row {row + 1}," not in str(expected) for row in range(len(table))]
                or pa.array([], "bool")
            )

    settings(max_examples=30)(given(tables())(agree))()
    assert sum(skipped) >= 10, "hardly any row was left to Arrow"
    for table in odd_tables():
        agree(table)


def test_rows_are_parsed_when_drawn_from_a_copy_and_keep_their_identities(
    tmp_path, model, monkeypatch
):
    rows = [verl_row(f'Caf\xe9 "{n}"\n', str(n), index=n, weight=n / 4) for n in range(3000)]
    file, parsed = write_parquet(tmp_path / "rows.parquet", rows), []
    monkeypatch.setattr(
        splits, "read_example", lambda *row, **how: parsed.append(row) or read_example(*row, **how)
    )
    store = load(model, file, "data.train_max_samples=5").store
    assert len(parsed) == 1 + 5
    file.unlink()
    assert store[2999].location == f"{file}, row 3000"
    assert store[2999].extra_info == {"index": 2999, "weight": 749.75}
    assert store.identities[2999].tobytes().hex() == "13abf37aea2dd3c69673f87b40112f4d", (
        "checkpoints hold these hashes"
    )


def test_damaged_and_oversized_rows_are_named(tmp_path, model):
    texts = pa.array([b"a", b"b", b" ", *[b"c"] * 300, b"\xff"]).view(pa.string())
    pq.write_table(
        pa.table({"prompt": texts, "answer": ["1"] * len(texts)}), file := tmp_path / "rows.parquet"
    )
    with pytest.raises(
        UserError, match=r"(?s)row 3, column prompt: it is empty.*rows 257 to 304, column prompt"
    ):
        load(model, file, "data.answer_key=answer")
    rows = [verl_row(text) for text in ("a", " ", np.random.default_rng(0).bytes(2**21).hex())]
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=2)
    with pytest.raises(UserError, match=r"rows 3 to 3, is larger"):
        load(model, file, "data.max_row_bytes=100000")


def test_a_large_split_drops_the_same_rows_without_tokenizing_those_that_must_fit(
    tmp_path, model, monkeypatch
):
    texts = [letter * count for letter in "a\xe9" for count in range(1, 60)]
    file, tokenized = write_parquet(tmp_path / "rows.parquet", list(map(verl_row, texts))), []
    overrides = "data.filter_overlong_prompts=true", "data.max_prompt_length=60"
    small, encode = load(model, file, *overrides), Tokenizer.encode_rendered
    lengths = small.sampled_lengths().tolist()
    monkeypatch.setattr(prompts, "MEASURED_AT_START", 10)
    monkeypatch.setattr(
        Tokenizer, "encode_rendered", lambda self, all: tokenized.extend(all) or encode(self, all)
    )
    large = load(model, file, *overrides)
    assert not any("\na<" in text for text in tokenized)
    assert any("\n\xe9<" in text for text in tokenized)
    assert 0 < len(large) < len(texts) and large.summary() == small.summary()
    assert large.identities().tolist() == small.identities().tolist()
    assert large.sampled_lengths().tolist() == lengths
    assert large.mean_length == np.mean([length for length in lengths if length <= 60])
