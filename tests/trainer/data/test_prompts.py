import gzip
import json

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from config.errors import UserError
from config.schema import DataConfig
from rollout.tokenizer import Tokenizer
from tests.support.launches import MODEL, config_with, verl_row, write_parquet
from tests.support.models import BOS
from trainer.data import files
from trainer.data.splits import load_splits

ROWS = [verl_row(f"Caf\xe9 {n}\u2028?", truth=str(n), index=n) for n in range(3)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def load(tmp_path, tiny_model):
    def load(content, *overrides, template=True, split=0):
        file = tmp_path / "rows.json"
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        config = config_with(f"data.train_files={file}", f"{MODEL}.path={tiny_model()}", *overrides)
        tokenizer = Tokenizer(tiny_model(), config.model)
        if not template:
            tokenizer.backend.chat_template = None
        return load_splits(config, tokenizer)[split]

    return load


def texts(prompts):
    return [
        prompts.tokenizer.backend.decode(ids)
        for ids in prompts.encode([prompts[n] for n in range(len(prompts))])
    ]


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        gzip.compress(LINES.encode()),
        json.dumps(ROWS, indent=2),
        [row | {"prompt": json.dumps(row["prompt"])} for row in ROWS],
        [row | {"prompt": repr(row["prompt"])} for row in ROWS],
        [row | {"prompt": row["prompt"][0]["content"]} for row in ROWS],
    ],
    ids=[
        "lines",
        "bom-crlf-blank",
        "utf-16",
        "gzip",
        "array",
        "json-string",
        "python-string",
        "plain-string",
    ],
)
def test_every_way_to_save_gives_the_same_prompts(load, content):
    prompts = load(content)
    assert texts(prompts) == [f"<s>u:Caf\xe9 {n}\u2028?\na:" for n in range(3)]
    assert (prompts[2].ground_truth, prompts[2].extra_info) == ("2", {"index": 2})


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.floats(allow_nan=False) | st.none())),
    st.booleans(),
    st.integers(1, 40),
)
def test_json_is_read_as_the_standard_library_reads_it_whatever_the_window(
    tmp_path_factory, rows, as_array, chunk
):
    file = tmp_path_factory.getbasetemp() / "any.json"
    file.write_text(json.dumps(rows) if as_array else "\n".join(map(json.dumps, rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "CHUNK", chunk)
        assert [row for _, row in files.read_rows(file, DataConfig())] == rows


def test_json_values_stay_as_they_were_written_which_pyarrow_does_not_promise(tmp_path):
    rows = [{"answer": 1, "day": "2024-01-01"}, {"answer": "one"}, {"answer": [1.5], "id": 2**70}]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [row for _, row in files.read_rows(file, DataConfig())] == rows
    with pytest.raises(pa.ArrowInvalid):
        pyarrow.json.read_json(file)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            b"prompt,answer\nQ,1",
            "is not Parquet, JSON or JSON Lines. It starts with 'prompt,answer.*Convert it",
        ),
        (b"PAR1 and no more", "cannot be read: .* copy it again"),
        (gzip.compress(LINES.encode())[:-20], "cannot be read: .* copy it again"),
        (gzip.compress(b"")[:10] + b"\xff" * 20, "cannot be read: .* copy it again"),
        (json.dumps(ROWS)[:-1], "row 3 .*Is the file cut short"),
        (
            LINES.replace("\xe9", "\ud800", 1).encode("utf-16", "surrogatepass"),
            "row 1, column prompt: .* as UTF-8",
        ),
    ],
    ids=[
        "csv",
        "truncated-parquet",
        "truncated-gzip",
        "corrupt-gzip",
        "truncated-array",
        "invalid-utf-16",
    ],
)
def test_a_bad_file_gets_its_cause_and_a_fix(load, content, cause):
    with pytest.raises(UserError, match=f"rows.json,? {cause}"):
        load(content)


def test_a_glob_of_files_with_different_columns_and_truths(load, tmp_path):
    truths = ["a", 1.5, [1, 2], {"target": 3, "numbers": [4]}]
    for number, truth in enumerate(truths):
        write_parquet(
            tmp_path / f"part{number}.parquet",
            [verl_row("Q", truth, "") | {f"column{number}": number}],
        )
    prompts = load("", f"data.train_files='{tmp_path}/part*.parquet'")
    assert [prompts[row][2:5] for row in range(4)] == [
        ("", truth, {f"column{n}": n}) for n, truth in enumerate(truths)
    ]


def test_ones_own_file_needs_no_conversion_and_can_be_split(load):
    rows = [{"question": f"Q{n}", "answer": n, "topic": "t"} for n in range(10)]
    keys = [
        "data.prompt_key=question",
        "data.answer_key=answer",
        "data.system_prompt=Hi",
        "data.val_fraction=0.2",
    ]
    training, validation = (load(rows, *keys, split=split) for split in (0, 1))
    assert len(validation) == 2
    assert sorted(texts(training) + texts(validation)) == [
        f"<s>s:Hi\nu:Q{n}\na:" for n in range(10)
    ]
    assert training[0].extra_info == {"topic": "t"}
    assert load([{"prompt": "Q"}], "custom_reward_function.path=mine.py")[0].ground_truth is None


@pytest.mark.parametrize(
    "text",
    [
        "A talk.\nUser: Sum.\nAssistant: Let me see.\n<think>",
        "<s><|im_start|>user\nSum<|im_end|>\n<|im_start|>assistant\nSo\n<think>",
    ],
)
def test_finished_text_is_not_templated_again(load, text):
    prompts = load([verl_row(text)])
    assert texts(prompts) == ["<s>" + text.removeprefix("<s>")]
    assert "hold finished prompt text" in prompts.summary()[1]
    assert texts(load([verl_row(text)], "data.apply_chat_template=true"))[0].startswith("<s>u:")


def test_a_model_without_a_template_gets_plain_text_or_a_message(load):
    prompts = load([verl_row("Q")], template=False)
    assert (texts(prompts), prompts.encode([prompts[0]])[0].count(BOS)) == (["<s>Q"], 1)
    with pytest.raises(UserError, match="custom_chat_template"):
        load([verl_row("Q")], "data.apply_chat_template=true", template=False)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.filter_overlong_prompts=true", ["<s>u:ab\na:"]),
        ("data.truncation=left", ["<s>u:ab\na:", "cdefg\na:"]),
        ("data.truncation=right", ["<s>u:ab\na:", "<s>u:abcde"]),
        ("data.truncation=middle", ["<s>u:ab\na:", "<s>u:ag\na:"]),
    ],
)
def test_over_long_prompts(load, override, expected):
    prompts = load([verl_row("ab"), verl_row("abcdefg")], "data.max_prompt_length=8", override)
    assert texts(prompts) == expected
    assert "1 of 2 prompts are over" in prompts.summary()[1]


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        (
            json.dumps(verl_row("x" * 600)),
            "row 2, column prompt: 1 train prompt.* exceed the 512 tokens",
        ),
        (json.dumps(verl_row(" ")), "row 2, column prompt: it is empty"),
        (json.dumps(verl_row("Q", None)), "row 2, column reward_model.ground_truth"),
        (json.dumps(verl_row("Q") | {"extra_info": 3}), "row 2, column extra_info"),
        ('{"promt": "Q"}', "row 2, column prompt: it is missing. Did you mean promt"),
        (
            b'{"prompt": "Caf\xe9", "reward_model": {"ground_truth": 1}}',
            "row 2, column prompt: .* Save the file as UTF-8",
        ),
        ('{"prompt": "Q",}', "row 2 is not valid JSON"),
        ('{"prompt": "Q', "row 2 is not valid JSON"),
        ("3", "row 2 must be an object"),
        (json.dumps(verl_row("x" * 5000)), "row 2 is larger than .* data.max_row_bytes"),
        ('{"a":' + "[" * 40 + "]" * 40 + "}", "row 2 is nested deeper than data.max_row_depth"),
        ('{"a":' + "[" * 10**5, "row 2 is nested deeper"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named(load, second_line, cause):
    second_line = second_line.encode() if isinstance(second_line, str) else second_line
    with pytest.raises(UserError, match=f"rows.json, {cause}"):
        load(json.dumps(ROWS[0]).encode() + b"\n" + second_line, "data.max_row_bytes=4000")


def test_a_users_data_set_class(load, tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Mine:\n"
        "    def __init__(self, data_files, tokenizer, config, processor=None):\n"
        "        self.word = config.word\n"
        "    def __len__(self): return 2\n"
        "    def __getitem__(self, n):\n"
        "        return {'raw_prompt': [{'role': 'user', 'content': self.word * (n + 1)}],\n"
        "                'reward_model': {'ground_truth': n}}\n"
    )
    prompts = load(
        "", f"data.custom_cls.path={tmp_path}/mine.py", "data.custom_cls.name=Mine", "+data.word=hi"
    )
    assert texts(prompts) == ["<s>u:hi\na:", "<s>u:hihi\na:"]


def load_table(tmp_path, model, path, *overrides):
    config = config_with(
        f"data.train_files='{path}'", f"{MODEL}.path={model}", "data.answer_key=answer", *overrides
    )
    return load_splits(config, Tokenizer(model, config.model))[0]


def test_parquet_keeps_partitions_and_reads_float32_and_nanoseconds(tmp_path, tiny_model):
    stamps = pa.array([1_700_000_000_123_456_789] * 2, pa.timestamp("ns", "UTC"))
    info = pa.StructArray.from_arrays(
        [stamps, pa.array([[0.1], None], pa.list_(pa.float32()))], ["at", "list"]
    )
    table = pa.table(
        {"prompt": ["a", "b"], "answer": pa.array([2.7, 1e-5], pa.float32()), "extra_info": info}
    )
    pq.write_to_dataset(
        table.append_column("data_source", [["math", "openai/gsm8k"]]),
        tmp_path / "set",
        ["data_source"],
    )
    for path in (tmp_path / "set", tmp_path / "set/*/*.parquet"):
        first, second = (load_table(tmp_path, tiny_model(), path)[row] for row in range(2))
        found = [(row.data_source, row.ground_truth) for row in (first, second)]
        assert found == [("math", 2.7), ("openai/gsm8k", 1e-5)]
        assert (first.extra_info["list"], first.extra_info["at"].microsecond) == ([0.1], 123456)


def test_a_parquet_value_that_python_cannot_hold_is_named(tmp_path, tiny_model):
    for bad in (pa.array([2**62], pa.timestamp("ms")), pa.array([b"\xff"]).view(pa.string())):
        pq.write_table(
            pa.table({"prompt": ["a"], "answer": ["1"], "odd": bad}), tmp_path / "rows.parquet"
        )
        with pytest.raises(UserError, match="rows 1 to 1, column odd: it cannot be read"):
            load_table(tmp_path, tiny_model(), tmp_path / "rows.parquet")


@pytest.mark.parametrize("depth", [800, 8000])
def test_deep_json_text_is_refused(load, depth):
    with pytest.raises(
        UserError, match="row 1, column extra_info: it holds JSON that is nested more than"
    ):
        load([verl_row("a") | {"extra_info": '{"a":' * depth + "1" + "}" * depth}])


def test_a_huge_row_is_never_tokenized_whole(load, monkeypatch):
    longest, encode = [], Tokenizer.encode_rendered
    monkeypatch.setattr(
        Tokenizer,
        "encode_rendered",
        lambda self, all: longest.extend(map(len, all)) or encode(self, all),
    )
    rows = [verl_row("a"), verl_row("x " * 15_000_000 + "end")]
    assert len(load(rows, "data.filter_overlong_prompts=true")) == 1
    assert "x x end" in texts(load(rows, "data.truncation=left"))[1]
    assert max(longest) < 10_000


def test_a_system_column_is_used_or_named(load):
    assert "RULES" in texts(load([verl_row("a") | {"system": "RULES"}]))[0]
    assert (
        "RULES" not in texts(load([verl_row("a") | {"system": "RULES"}], "data.system_key=null"))[0]
    )
    with pytest.raises(UserError, match="column system: the prompt has another system message"):
        load([verl_row("a") | {"system": "RULES", "prompt": [{"role": "system", "content": "b"}]}])
