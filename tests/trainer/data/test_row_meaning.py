"""A row means the same in any format, and gets what it asks for or is refused.

The doctor shows both.
"""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest

from config.errors import UserError
from rollout.tokenizer import Tokenizer
from tests.support.launches import MODEL, ROLLOUT, job_of, verl_row, write_parquet
from tests.support.models import write_chat_model
from trainer import doctor, evaluate
from trainer.data.splits import load_splits


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("meaning"))


@pytest.fixture
def line(tmp_path, model):
    def line(rows, *overrides):
        if isinstance(rows, list):
            (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return [
            f"{MODEL}.path={model}",
            f"data.train_files={file if isinstance(rows, list) else rows}",
            *overrides,
        ]

    return line


@pytest.fixture
def load(line, model):
    def load(rows, *overrides):
        config = job_of(*line(rows, *overrides))
        tokenizer = Tokenizer(model, config.model, learns_turn_end=config.supervised)
        return load_splits(config, tokenizer)[0]

    return load


def texts(rows):
    """Return for each SFT row all its text, and the part that is trained."""
    decode, batches = rows.tokenizer.backend.decode, [rows.batch([row]) for row in range(len(rows))]
    return [
        (decode([*one.prompts[0].token_ids, *one.token_ids]), decode(one.token_ids[one.mask]))
        for one in batches
    ]


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def corrected(**mark):
    return [
        turn("user", "Q"),
        turn("assistant", "Wrong.", **mark),
        turn("user", "No."),
        turn("assistant", "Right."),
    ]


MARKS = [
    {name: no}
    for name in ("loss_mask", "step_loss_mask", "loss_scale", "weight")
    for no in (0, 0.0)
]
MARKS += [
    {"loss": False},
    {"train": False},
    {"trainable": False},
    {"masked": True},
    {"weight": 1, "loss": False},
]


def test_a_marked_turn_is_context_and_is_not_trained(load, messages):
    rows = [{"messages": corrected(**mark)} for mark in MARKS]
    for mark in MARKS:
        speakers = zip(("human", "gpt") * 2, corrected(**mark), strict=True)
        turns = [{"from": who, "value": one["content"]} for who, one in speakers]
        rows.append({"conversations": [turns[0], turns[1] | mark, *turns[2:]]})
    rows.append({"messages": corrected(), "loss_mask": [0, 0, 0, 1]})
    rows.append({"question": corrected(loss=False)[:3], "answer": "Right."})
    for whole, trained in texts(load(rows, "--entry=sft")):
        assert "Wrong." in whole and trained == "Right.<|im_end|>"
    kept = [
        {"messages": corrected(**mark)}
        for mark in ({"loss": True}, {"loss_mask": None}, {"masked": False})
    ]
    found = {trained for _, trained in texts(load(kept, "--entry=sft"))}
    assert found == {"Wrong.<|im_end|>Right.<|im_end|>"}
    assert "warning" not in messages.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"messages": corrected(loss_scale=2)},
            "loss_scale must be 0, to leave it untrained, or 1, not 2",
        ),
        ({"messages": corrected(train="no")}, "train must be 0"),
        ({"messages": corrected(loss=False)[:2]}, "every assistant turn is marked"),
        ({"messages": corrected(), "loss_mask": [0, 1]}, "a 0 or a 1 for each of the 4 messages"),
        (
            {
                "messages": [
                    turn("user", "Q"),
                    turn("assistant", [{"type": "text", "text": "A", "train": False}]),
                ]
            },
            "a part of a turn is marked",
        ),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(load, row, cause):
    with pytest.raises(UserError, match=f"row 1, column .*{cause}"):
        load([row], "--entry=sft")


def test_a_field_that_nothing_reads_is_named_once(line, messages):
    template = "{% for m in messages %}{{ m.role }}{{ m.channel }}: {{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant{% endif %}"
    row = {
        "messages": [
            turn("user", "Q", train=True),
            turn("assistant", "A", skip_loss=True, channel="final"),
        ]
    }
    doctor.main(
        [
            "--entry=sft",
            "--only=data",
            *line([row, row], f"model.custom_chat_template='{template}'"),
        ]
    )
    assert (
        messages.text.count(
            "row 1: neither Tandem nor the chat template reads the field 'skip_loss'"
        )
        == 1
    )
    assert "'train' of a message with the role 'user' has no effect" in messages.text
    assert "'channel'" not in messages.text and "row 2" not in messages.text


def calling(name, arguments, properties, required):
    parameters = {"type": "object", "properties": properties, "required": required}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    tool = {"type": "function", "function": {"name": name, "parameters": parameters}}
    return {
        "tools": [tool],
        "messages": [turn("user", "Q"), turn("assistant", "", tool_calls=[call])],
    }


TEXT, TEXT_OR_NULL = {"type": ["string"]}, {"type": ["string", "null"]}
TOOL_ROWS = [
    calling(
        "order",
        {"amount": 3, "sizes": [1, 2], "note": None},
        {
            "amount": {"type": ["integer"], "minimum": 1},
            "sizes": {"type": ["array"], "items": {"type": "integer", "enum": [1, 2]}},
            "note": TEXT_OR_NULL | {"default": None},
        },
        ["amount"],
    ),
    calling(
        "pay",
        {"currency": "EUR", "amount": 2.5, "sizes": [0.5, 2.0]},
        {
            "currency": TEXT,
            "amount": {"type": ["number"], "minimum": 0.5},
            "sizes": {"type": ["array"], "items": {"type": "number", "enum": [0.5, 2.0]}},
        },
        ["currency", "amount"],
    ),
    calling("remind", {"currency": None}, {"currency": TEXT_OR_NULL}, ["currency"]),
    calling("write", {"note": None}, {"note": TEXT_OR_NULL}, ["note"]),
]


@pytest.mark.parametrize("form", ["parquet", "arrow", "dataset", "json feature"])
def test_structs_train_the_calls_and_schemas_that_were_written(load, tmp_path, messages, form):
    expected, file = texts(load(TOOL_ROWS, "--entry=sft")), tmp_path / "rows"
    assert '"amount": 3,' in expected[0][1] and '"minimum": 1}' in expected[0][0]
    if form == "parquet":
        write_parquet(file, TOOL_ROWS)
    elif form == "arrow":
        pyarrow.feather.write_feather(pa.Table.from_pylist(TOOL_ROWS), file)
    elif form == "dataset":
        datasets.Dataset(pa.Table.from_pylist(TOOL_ROWS)).save_to_disk(file)
    else:
        features = datasets.Features(
            tools=datasets.List(datasets.Json()), messages=datasets.List(datasets.Json())
        )
        datasets.Dataset.from_list(TOOL_ROWS, features).to_parquet(file)
    assert texts(load(file, "--entry=sft")) == expected
    assert messages.text.count("store them as JSON text") == (form != "json feature")


def test_a_json_column_has_the_values_that_datasets_gives(load, tmp_path):
    truths = [{"target": ["Paris"]}, "Paris", ["a", None], 3, 2.0]
    scoring = {"style": datasets.Value("string"), "ground_truth": datasets.Json()}
    features = datasets.Features(
        prompt=datasets.Value("string"), reward_model=scoring, extra_info=datasets.Json()
    )
    rows = [
        {
            "prompt": "Q",
            "reward_model": {"style": "rule", "ground_truth": truth},
            "extra_info": {"was": truth},
        }
        for truth in truths
    ]
    data = datasets.Dataset.from_list(rows, features)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        found = load(tmp_path / name)
        assert repr([found[row].ground_truth for row in range(5)]) == repr(truths)
        assert [found[row].extra_info for row in range(5)] == list(data["extra_info"])


def test_letter_case_and_outer_spaces_of_a_column_do_not_matter(load, tmp_path):
    (table := tmp_path / "a.csv").write_text(
        "instruction,Input,output ,SYSTEM\nAdd.,1 and 2,3,Be brief.\n"
    )
    clean = [{"instruction": "Add.", "input": "1 and 2", "output": "3", "system": "Be brief."}]
    assert texts(load(table, "--entry=sft")) == texts(load(clean, "--entry=sft"))
    rows = [
        {"Prompt": f"Q{n}", "Answer": "1", "Data_Source": "arithmetic", "Level": n}
        for n in range(4)
    ]
    rows[3]["system "] = "Be brief."
    for source in (
        rows,
        write_parquet(tmp_path / "a.parquet", [{"system ": None} | row for row in rows]),
    ):
        found = load(source, "data.answer_key=answer")
        assert found[2].data_source == "arithmetic"
        assert found[2].ground_truth == "1"
        assert found[2].extra_info["Level"] == 2
        assert found[3].messages == [turn("system", "Be brief."), turn("user", "Q3")]


def test_answers_that_pandas_has_saved(load, tmp_path):
    answers = [["Paris", "paris city"], ["it's", "b"], {"target": ["a"]}, [1, 2], "[0, 1)"]
    frame = pd.DataFrame(
        {"prompt": "Q", "answer": [*answers, pd.Series(["x", "y"]).to_numpy(object)]}
    )
    frame.to_csv(file := tmp_path / "a.csv")
    for parses, expected in (
        ("true", [*answers, ["x", "y"]]),
        ("false", list(map(str, frame["answer"]))),
    ):
        rows = load(file, "data.answer_key=answer", f"data.csv.parse_answers={parses}")
        assert [rows[row].ground_truth for row in range(6)] == expected


def test_stored_messages_are_known_by_any_first_key(load, tmp_path):
    named = [{"name": "Ann", **turn("user", "Q")}]
    people = json.dumps([{"name": "Ann", "role": "admin"}])
    (template := tmp_path / "format.jinja").write_text("{{ content }}!")
    rows = [verl_row("") | {"prompt": text} for text in (json.dumps(named), repr(named), people)]
    found = load(rows, f"data.format_prompt={template}")
    assert [found[row].messages for row in range(3)] == [named, named, [turn("user", f"{people}!")]]


def test_sft_trains_an_answer_as_its_file_has_it(load, tmp_path):
    stored, roles = json.dumps([turn("assistant", "A")]), json.dumps([{"role": "admin"}])
    answers = {
        "1.10": "1.10",
        "true": "true",
        "1e3": "1e3",
        json.dumps(stored): "A",
        json.dumps(roles): roles,
    }
    layouts = [("question", "answer"), ("instruction", "output"), ("prompt", "completion")]
    lines = [
        f'{{"{asks}": "Q", "{replies}": {text}}}' for asks, replies in layouts for text in answers
    ]
    (file := tmp_path / "a.jsonl").write_text("\n".join(lines))
    trained = [text.removesuffix("<|im_end|>") for _, text in texts(load(file, "--entry=sft"))]
    assert trained == [*answers.values()] * 3
    mixed = write_parquet(
        tmp_path / "a.parquet", [{"question": "Q", "answer": answer} for answer in (2.5, 3)]
    )
    with pytest.raises(UserError, match=r"row 2, column answer: .*may have been written as 3\."):
        load(mixed, "--entry=sft")


OWN_REWARD, IGNORES_NAME = "custom_reward_function.path=reward.py", "data.agent_name_key=null"
MODEL_STYLE = {"reward_model": {"style": "model", "ground_truth": "1"}}


@pytest.mark.parametrize(
    ("wish", "overrides", "cause"),
    [
        (
            {"agent_name": "single_turn_agent"},
            [f"{ROLLOUT}.agent.path=game.py"],
            "agent.path plays every row",
        ),
        (
            {"agent_name": "tool_agent"},
            [f"{ROLLOUT}.agent.command=play"],
            "agent.command plays every row",
        ),
        (
            {"agent_name": "tool_agent"},
            [f"{ROLLOUT}.agent.openenv_url=http://127.0.0.1:1"],
            "openenv_url plays",
        ),
        ({"agent_name": "tool_agent"}, [], "the run has no tools"),
        ({"agent_name": "tool-agent"}, [], "no such agent. Did you mean tool_agent"),
        (MODEL_STYLE, [], "asks for a reward model"),
        (MODEL_STYLE, [OWN_REWARD], "asks for a reward model"),
        (MODEL_STYLE, [f"{ROLLOUT}.agent.command=play"], "asks for a reward model"),
    ],
)
def test_a_row_that_would_get_another_agent_or_scorer_is_refused(
    line, load, tmp_path, wish, overrides, cause
):
    usual = verl_row("Q", data_source="arithmetic") | {"agent_name": None}
    file = write_parquet(tmp_path / "a.parquet", [usual] * 30 + [usual | wish] * 30)
    with pytest.raises(UserError, match=f"a.parquet, row 31, column .*{cause}") as refusal:
        doctor.main(["--only=data", *line(file, *overrides)])
    [problem] = refusal.value.problems
    cure = IGNORES_NAME if "agent_name" in wish else "data.reward_style_key=null"
    assert cure in problem and len(load(file, *overrides, cure)) == 60


def test_rows_that_get_what_they_ask_for_pass(load):
    assert len(load([verl_row("Q") | {"agent_name": "single_turn_agent"}])) == 1
    own = [f"{ROLLOUT}.agent.path=game.py", f"{ROLLOUT}.agent.name=guess"]
    assert len(load([verl_row("Q") | {"agent_name": "guess"}], *own)) == 1
    of_dapo = {"reward_model": {"style": "rule-lighteval/MATH_v2", "ground_truth": "1"}}
    judge = ["reward_model.enable=true", "reward_model.model.path=judge"]
    rows = load([verl_row("Q") | of_dapo, verl_row("Q") | MODEL_STYLE], *judge)
    assert (rows[0].style, rows[1].style) == ("rule", "model")


def test_evaluate_refuses_such_a_row_too(model, tmp_path):
    file = write_parquet(
        tmp_path / "a.parquet", [verl_row("Q", data_source="arithmetic") | MODEL_STYLE]
    )
    line = [
        f"{MODEL}.path={model}",
        f"data.val_files={file}",
        "trainer.device=cpu",
        "reward.num_workers=1",
    ]
    with pytest.raises(UserError, match=r"row 1, column reward_model\.style"):
        evaluate.main([f"--out={tmp_path}/out", *line])


def test_thousands_of_unknown_data_sources_are_counted(line):
    with pytest.raises(UserError, match="1,995 more data source") as refusal:
        doctor.main(
            ["--only=data", *line([verl_row("Q", data_source=f"s{n}") for n in range(2000)])]
        )
    assert len(refusal.value.problems) == 6


def test_a_prompt_of_json_records_is_no_conversation(load):
    prompts = ['[{"from": "Oslo", "value": 3}]', '[{"id": 1, "role": "admin", "content": "Hi"}]']
    rows = load([{"prompt": prompt, "answer": "1"} for prompt in prompts], "data.answer_key=answer")
    assert [rows[row].messages for row in range(2)] == [
        [turn("user", prompt)] for prompt in prompts
    ]
