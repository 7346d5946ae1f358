"""Data as people have it: spreadsheets, saved data sets, the hub, SFT's layouts and mixtures."""

import csv
import gzip
import io
import json
from collections import Counter

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from config.errors import UserError
from config.schema import DataConfig
from rollout.tokenizer import Tokenizer
from tests.support.launches import MODEL, config_with, job_of, verl_row, write_parquet
from tests.support.models import write_chat_model
from trainer import doctor
from trainer.curriculum.mixture import Mixture
from trainer.curriculum.stack import build_curriculum
from trainer.data.files import read_rows
from trainer.data.splits import load_splits
from trainer.storage.checkpoint import Progress
from trainer.storage.snapshot import Snapshot

TABLE = [
    ["prompt", "answer", "data_source"],
    ['Caf\xe9, "two"\nlines?', "007", ""],
    ["NA", "1.50", "arithmetic"],
]
EXPECTED = [(TABLE[1][0], "007", "default"), ("NA", "1.50", "arithmetic")]


def written(table=TABLE, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(table)
    return text.getvalue()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("tables"))


@pytest.fixture
def load(model):
    def load(*overrides):
        config = job_of(f"{MODEL}.path={model}", *overrides)
        return load_splits(config, Tokenizer(model, config.model))

    return load


def contents(rows):
    return [
        (rows[n].messages[-1]["content"], rows[n].ground_truth, rows[n].data_source)
        for n in range(len(rows))
    ]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", written().encode(), []),
        ("A.CSV", (written() + ",,\r\n\r\n").encode("utf-8-sig"), []),
        ("a.csv", written(lineterminator="\r", quoting=csv.QUOTE_ALL).rstrip().encode(), []),
        ("a.csv", written([[*row, "", ""] for row in TABLE]).encode(), []),
        ("a.tsv", written(delimiter="\t").encode(), []),
        ("case.csv", written([["Prompt", " ANSWER", "Data Source "], *TABLE[1:]]).encode(), []),
        ("spaces.csv", f"{written(TABLE[:2])}   \r\n{written(TABLE[2:])}".encode(), []),
        (
            "typed.csv",
            b"prompt, answer, data_source\n"
            b'"Caf\xc3\xa9, ""two""\nlines?", 007,\nNA, 1.50, arithmetic',
            [],
        ),
        (
            "joined.csv",
            b"".join(written(TABLE[::step][:2]).encode("utf-8-sig") for step in (1, 2)),
            [],
        ),
        (
            "turned.csv",
            (written(TABLE[:2]) + written([row[::-1] for row in TABLE[::2]])).encode(),
            [],
        ),
        ("a.csv.gz", gzip.compress(written().encode()), []),
        ("a.csv", written(delimiter=";").encode("cp1252"), ["delimiter=';'", "encoding=cp1252"]),
        ("a.csv", written(delimiter="\t").encode("utf-16"), ["delimiter='\\t'", "encoding=utf-16"]),
        ("a.csv", f"Questions,,\n{written()}".encode(), ["skip_rows=1"]),
        (
            "json.csv",
            json.dumps(
                [dict(zip(TABLE[0], (a, b, c or None), strict=True)) for a, b, c in TABLE[1:]]
            ).encode(),
            [],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_as_a_spreadsheet_saves_it(load, tmp_path, name, content, options):
    (tmp_path / name).write_bytes(content)
    rows, _ = load(
        f"data.train_files={tmp_path / name}",
        "data.answer_key=answer",
        *(f"data.csv.{one}" for one in options),
    )
    assert contents(rows) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (written(delimiter=";").encode(), "data.csv.delimiter"),
        (b"prompt;answer\nWhy?;1\n", "only one column.*data.csv.delimiter"),
        (b"prompt\tanswer\nWhy?\t1\n", r"""only one column.*data.csv.delimiter="'\\t'"\."""),
        (b'prompt,answer\n"q1,5\nsay "hi",7\n', "row 2: text follows a closing quote in line 3"),
        (
            b'prompt,answer\n"Hello" is in which language?,English\n',
            "row 2: text follows.*quoted=false",
        ),
        (b"prompt,answer\n\nWhy?,1\n\n,2\n", "row 5, column prompt"),
        (b'prompt,answer\n"Two\nlines",1\n,2\n', r"row 3 \(line 4\), column prompt"),
        (b"prompt,answer\nWhy?, \n", "row 2, column answer: there is no ground truth"),
        (b"Prompt,PROMPT,answer\nWhy?,How?,1\n", "both 'Prompt' and 'PROMPT'"),
        (
            b"prompt,answer\nWhere?,\"['Paris', 'city']\"\n",
            "row 2, column answer: .*data.csv.parse_answers",
        ),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "Git LFS pointer.*git lfs pull",
        ),
        (b"PK\x03\x04\x14\x00", "is a spreadsheet.*Save the sheet as CSV"),
        (f"sep=,\n{written()}".encode(), "data.csv.skip_rows"),
        (f"Questions\n{written()}".encode(), "data.csv.skip_rows"),
        (f"Questions,,\n{written()}".encode(), "names one column at most.*data.csv.skip_rows"),
        (written().encode("cp1252"), "data.csv.encoding"),
        (written().encode("utf-16"), "data.csv.encoding"),
        (b"prompt,answer,answer\nWhy?,1,2\n", "'answer' occurs twice"),
        (b"prompt,answer\nWhy?,1,000\n", "row 2 has 3 cell.*needs quotes"),
        (b"prompt,answer\nWhy?,1\n,2\n", "row 3, column prompt"),
        (b'prompt,answer\nWhy?,"1\nHow?,2\n', "quote is never closed"),
        (b"prompt,answer\n", "there are no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_that_cannot_be_read_names_the_cause(load, tmp_path, content, cause):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        load(f"data.train_files={tmp_path}/a.csv", "data.answer_key=answer")


@given(st.lists(st.tuples(*[st.text(st.sampled_from('a0,;"\n\t é'), min_size=1)] * 2), max_size=5))
def test_any_text_survives_a_csv_file(tmp_path_factory, cells):
    (file := tmp_path_factory.getbasetemp() / "any.csv").write_bytes(
        written([("a", "b"), *cells]).encode()
    )
    assert [(row["a"], row["b"]) for _, row in read_rows(file, DataConfig())] == [
        pair for pair in cells if "".join(pair).strip()
    ]


def test_saved_data_sets_arrow_files_and_parts(load, tmp_path):
    train, test = (
        [verl_row(f"{name} {n}", str(n), "arithmetic") for n in range(3)]
        for name in ("Train", "Test")
    )
    write_parquet(tmp_path / "a.parquet", train)
    expected = contents(load(f"data.train_files={tmp_path}/a.parquet")[0])
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(train), test=datasets.Dataset.from_list(test)
    )
    splits.save_to_disk(tmp_path / "both")
    splits["train"].save_to_disk(tmp_path / "one", num_shards=2)
    pyarrow.feather.write_feather(pa.Table.from_pylist(train), tmp_path / "a.feather")
    pd.DataFrame(train).to_csv(tmp_path / "nested.csv")
    (tmp_path / "parts").mkdir()
    write_parquet(tmp_path / "parts/part-0.parquet", train)
    for name in ("both", "both@train", "both/train", "one", "a.feather", "nested.csv", "parts"):
        assert contents(load(f"data.train_files={tmp_path}/{name}")[0]) == expected, name
    validation = load(f"data.train_files={tmp_path}/both", f"data.val_files={tmp_path}/both")[1]
    assert contents(validation)[0][0] == "Test 0"
    with pytest.raises(UserError, match=r"has no split dev. Name one of train, test"):
        load(f"data.train_files={tmp_path}/both@dev")


def test_names_on_the_hub(tmp_path, model, monkeypatch, capfd, messages):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "datasets--team--sums"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    for subset, count in (("main", 3), ("other", 2)):
        (snapshot / subset).mkdir()
        write_parquet(
            snapshot / subset / "train-00000-of-00001.parquet",
            [verl_row("Q", "1", "arithmetic")] * count,
        )
    (snapshot / "test.jsonl").write_text(json.dumps(verl_row("Q", "1", "arithmetic")))
    files = [
        "data.train_files=[team/sums:main@train,team/sums@train]",
        "data.val_files=team/sums@test",
    ]
    doctor.main(["--only", "data", f"{MODEL}.path={model}", *files])
    printed = capfd.readouterr().out
    assert "train: 8 rows read" in printed and "val: 1 rows read" in printed
    assert "the subsets main, other together" in messages.text


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        (
            {
                "system": "S",
                "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
            },
            [turn("system", "S"), turn("user", "Q"), turn("assistant", "A")],
        ),
        (
            {
                "conversations": [
                    {"from": who, "value": text}
                    for who, text in [
                        ("human", "Q"),
                        ("function_call", json.dumps(CALL)),
                        ("observation", "1"),
                        ("gpt", "A"),
                    ]
                ]
            },
            [
                turn("user", "Q"),
                turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}]),
                turn("tool", "1"),
                turn("assistant", "A"),
            ],
        ),
        (
            {"instruction": "Add.", "input": "1 and 2", "output": 3},
            [turn("user", "Add.\n\n1 and 2"), turn("assistant", "3")],
        ),
        (
            {"instruction": "Q", "input": "", "output": "A", "history": [["P", "B"]]},
            [turn("user", "P"), turn("assistant", "B"), turn("user", "Q"), turn("assistant", "A")],
        ),
        ({"prompt": "Q", "completion": "A"}, [turn("user", "Q"), turn("assistant", "A")]),
        (
            {
                "prompt": [turn("user", "P"), turn("assistant", "B"), turn("user", "Q")],
                "completion": [turn("assistant", "A")],
            },
            [
                turn("user", "P"),
                turn("assistant", "B", weight=0),
                turn("user", "Q"),
                turn("assistant", "A"),
            ],
        ),
        (
            {"question": "Q", "answer": "A", "prompt": "no", "completion": "no"},
            [turn("user", "Q"), turn("assistant", "A")],
        ),
    ],
)
def test_the_usual_layouts_of_sft_train_as_their_messages_do(load, tmp_path, row, messages):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps({'messages': messages})}")
    rows, _ = load("--entry=sft", f"data.train_files={tmp_path}/a.jsonl")
    found, expected = rows.batch([0]), rows.batch([1])
    assert found.token_ids.tolist() == expected.token_ids.tolist()
    assert found.mask.tolist() == expected.mask.tolist()
    assert found.prompts[0].token_ids.tolist() == expected.prompts[0].token_ids.tolist()


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=4),
    st.integers(0, 200),
)
def test_every_batch_of_a_mixture_has_its_shares_and_no_row_repeats_early(sets, start):
    sizes, weights = zip(*sets, strict=True)
    data_sets = np.repeat(range(len(sets)), sizes)
    config = DataConfig(train_files=["a"] * len(sets), train_weights=list(weights))
    mixture = Mixture(data_sets, config, Progress())
    rows = mixture.rows(0, start + 64)
    assert mixture.rows(start, 64).tolist() == rows[start:].tolist()
    shares = np.bincount(data_sets[rows[start:]], minlength=len(sets))
    assert np.abs(shares - 64 * np.array(weights) / sum(weights)).max() <= 2
    for number in range(len(sets)):
        uses = np.bincount(rows, minlength=len(data_sets))[data_sets == number]
        assert uses.max() - uses.min() <= 1


def test_weights_follow_the_files_and_name_the_metrics(load, tmp_path):
    for name, count in (("big", 90), ("small", 10)):
        (tmp_path / f"{name}.csv").write_text(
            written([("prompt", "answer"), *[(name, "1")] * count])
        )
    line = [
        f"data.train_files=[{tmp_path}/big.csv,{tmp_path}/small.csv]",
        "data.answer_key=answer",
        "data.train_batch_size=20",
    ]
    rows, _ = load(*line, "data.train_weights=[1,3]", "data.val_fraction=0.1")
    curriculum = build_curriculum(config_with(*line, "data.train_weights=[1,3]"), rows, Snapshot())
    taken = [draw.row for draw in curriculum.draw(200, step=1)]
    assert Counter(rows.source_names(taken)) == {"big.csv": 50, "small.csv": 150}
    assert [f"{rows[row].messages[0]['content']}.csv" for row in taken] == rows.source_names(taken)
    with pytest.raises(UserError, match=r"1 weight.* for the 2 entries"):
        load(*line, "data.train_weights=[1]")


def test_stray_quotes_are_noticed_and_can_be_read_as_text(load, tmp_path, messages):
    (tmp_path / "a.tsv").write_text('prompt\tanswer\n"Open\t1\nNext\t2\nIt is 5"\t3\n')
    line = [f"data.train_files={tmp_path}/a.tsv", "data.answer_key=answer"]
    assert len(load(*line)[0]) == 1 and "data.csv.quoted=false" in messages.text
    found = [row[0] for row in contents(load(*line, "data.csv.quoted=false")[0])]
    assert found == ['"Open', "Next", 'It is 5"']
