"""Preference rows, from files to tokens and masks."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from config.errors import UserError
from rollout.batch import SAMPLE_BITS
from tests.support.launches import write_parquet
from tests.support.models import write_chat_model
from tests.support.preferences import chat, reply, splits_of, token_lists
from trainer.data.implicit_prompts import BadPairError, split_texts
from trainer.data.pair_tokens import PairTokens, Reply

S, U, A, E = "<|im_start|>system\n", "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>"
PAIR = {"prompt": "q", "chosen": " yes", "rejected": " no"}
KTO = "preference.loss=kto"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def load(tmp_path, model):
    return lambda rows, *overrides, **options: splits_of(
        tmp_path, model, rows, *overrides, **options
    )[0]


def shown(rows):
    backend = rows.tokenizer.backend
    return rows.first_as_text()[0].replace(backend.eos_token, "$").replace(backend.bos_token, "")


def both(prompt, chosen, rejected):
    return f"chosen:\n{prompt}{chosen}\n\nrejected:\n{prompt}{rejected}"


def templated(before=""):
    return both(f"{before}{U}q{E}\n{A}", f"[[yes{E}\n]]", f"[[no{E}\n]]")


def gpt(text):
    return {"from": "gpt", "value": text}


TEXT_SIDES = {"chosen": "yes", "rejected": "no"}
SPACED_SIDES = {"chosen": " yes", "rejected": " no"}
WHOLE_SIDES = {"chosen": chat("q", "yes"), "rejected": chat("q", "no")}
HH = {"chosen": "\n\nHuman: q\n\nAssistant: yes", "rejected": "\n\nHuman: q\n\nAssistant: no"}
LAYOUTS = {
    "messages": {"prompt": chat("q"), "chosen": reply("yes"), "rejected": reply("no")},
    "implicit": WHOLE_SIDES,
    "ultrafeedback": {"prompt": "q", "prompt_id": "0f", "messages": chat("q", "yes")}
    | {"score_chosen": 8.0, "score_rejected": 3.5}
    | WHOLE_SIDES,
    "openrlhf": {"chosen_score": None, "rejected_score": None} | WHOLE_SIDES,
    "repeated messages": {"prompt": chat("q")} | WHOLE_SIDES,
    "text sides": {"prompt": chat("q")} | TEXT_SIDES,
    "text prompt": {"prompt": "q", "chosen": reply("yes"), "rejected": reply("no")},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "q"}],
        "chosen": gpt("yes"),
        "rejected": gpt("no"),
    },
    "alpaca": {"instruction": "q", "input": ""} | TEXT_SIDES,
    "orca": {"system": "", "question": "q"} | TEXT_SIDES,
    "stored as text": {name: json.dumps(side) for name, side in WHOLE_SIDES.items()},
    "stored by pandas": {"prompt": "q", "chosen": str(gpt("yes")), "rejected": str(gpt("no"))},
    "messages column": {"messages": chat("q")} | TEXT_SIDES,
    "headers": {"Prompt ": chat("q"), "CHOSEN": "yes", "Rejected": "no"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_conversation(load, layout):
    rows = load([LAYOUTS[layout]])
    assert shown(rows) == templated()
    assert not rows.is_plain_text


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        (PAIR, [], both("q", "[[ yes$]]", "[[ no$]]")),
        ({"prompt": "q"} | TEXT_SIDES, ["data.apply_chat_template=true"], templated()),
        (HH, ["data.apply_chat_template=true"], templated()),
        (
            {"prompt": "\n\nHuman: q\n\nAssistant:", "response": " yes"} | SPACED_SIDES,
            ["data.apply_chat_template=true"],
            templated(),
        ),
        (HH, [], both("\n\nHuman: q\n\nAssistant:", "[[ yes$]]", "[[ no$]]")),
        (
            {"chosen": "It is blue", "rejected": "It is black"},
            [],
            both("It is", "[[ blue$]]", "[[ black$]]"),
        ),
        ({"system": "s", "question": "q"} | TEXT_SIDES, [], templated(f"{S}s{E}\n")),
        (WHOLE_SIDES, ["data.system_prompt=s"], templated(f"{S}s{E}\n")),
        (
            {"prompt": [{"role": "system", "content": "s"}]} | WHOLE_SIDES,
            [],
            templated(f"{S}s{E}\n"),
        ),
        ({"tools": '[{"name": "t"}]'} | WHOLE_SIDES, [], templated(f'{S}[{{"name": "t"}}]{E}\n')),
        (
            {"q": "1+1=", "a": 2, "b": 3},
            ["data.prompt_key=q", "data.chosen_key=a", "data.rejected_key=b"],
            both("1+1=", "[[2$]]", "[[3$]]"),
        ),
        (
            {"chosen": chat("a", "b", "q", "yes"), "rejected": chat("a", "b", "q", "no")},
            [],
            templated(f"{U}a{E}\n{A}b{E}\n"),
        ),
        (
            {"chosen": chat("q", "a", "why", "b"), "rejected": chat("q", "no")},
            [],
            both(f"{U}q{E}\n{A}", f"[[a{E}]]\n{U}why{E}\n{A}[[b{E}\n]]", f"[[no{E}\n]]"),
        ),
        (
            {name: reply("hi") + side for name, side in WHOLE_SIDES.items()},
            [],
            templated(f"{A}hi{E}\n"),
        ),
        (
            PAIR | {"prompt": {"a": "q"}},
            ["data.prompt_dict_keys=[a]"],
            both("q", "[[ yes$]]", "[[ no$]]"),
        ),
        ({"input": "q", "output": " a", "label": 0}, [KTO], "bad:\nq[[ a$]]"),
        ({"messages": chat("q", "a"), "label": True}, [KTO], f"good:\n{U}q{E}\n{A}[[a{E}\n]]"),
    ],
)
def test_what_is_trained(load, row, overrides, expected):
    assert shown(load([row], *overrides)) == expected


def test_a_note_says_when_text_skips_the_template(load):
    rows = load([PAIR])
    assert rows.is_plain_text
    assert "data.apply_chat_template=true" in rows.summary()[-1]
    assert len(load([PAIR], "data.apply_chat_template=false").summary()) == 1


def test_notes_name_text_that_may_be_written_by_mistake(load):
    rows = [PAIR, PAIR | {"prompt": "q "}, {"prompt": "q", "chosen": "q a", "rejected": "q b"}]
    _, space, twice, _ = load(rows).summary()
    assert "1 of 3 examples are text whose prompt ends in a space" in space
    assert "1 of 3 examples are text whose sides start with the prompt" in twice


def test_a_batch_has_a_group_for_each_example_even_if_prompts_are_equal(load):
    labelled = [{"prompt": "q", "completion": " a", "label": good} for good in (True, False, False)]
    rows = load([PAIR, *labelled], KTO)
    batch = rows.batch([2, 0, 1, 0])
    assert batch.groups.tolist() == [0, 1, 1, 2, 3, 3]
    assert (batch.ids % 2**SAMPLE_BITS).tolist() == [1, 0, 1, 0, 0, 1]
    assert [prompt.row for prompt in batch.prompts.values()] == [2, 0, 1, 0]
    assert rows.label_counts() == (2, 3)
    assert rows.mean_length == (batch.prompt_lengths[0] * 4 + 5 + 4 + 3 * 3) / 4


def test_a_side_whose_turns_the_template_rewrites_has_a_branch_for_each(load):
    chosen = chat("q", "<think>x</think>a", "why", "b")
    rows = load([{"chosen": chosen, "rejected": chat("q", "no")}])
    batch = rows.batch([0])
    tokens = batch.split(batch.token_ids)[0]
    branches = batch.branches()[0]
    assert all(branch.sees_prompt for branch in branches)
    assert [rows.tokenizer.backend.decode(tokens[branch.indices]) for branch in branches] == [
        f"<think>x</think>a{E}",
        f"a{E}\n{U}why{E}\n{A}b{E}\n",
    ]
    trained = rows.tokenizer.backend.decode(tokens[batch.split(batch.mask)[0]])
    assert trained == f"<think>x</think>a{E}b{E}\n"


def test_a_reward_model_reads_one_score_after_each_side(load):
    rows = load([WHOLE_SIDES | {"margin": "1.5"}, WHOLE_SIDES | {"margin": None}], entry="rm")
    batch = rows.batch([0, 1])
    assert batch.extras["margin"].tolist() == [1.5, 1.5, 0, 0]
    assert np.flatnonzero(batch.mask).tolist() == (batch.offsets[1:] - 1).tolist()
    assert not batch.token_ids[batch.mask].any()


def test_labels_as_people_save_them(load, tmp_path):
    file = tmp_path / "labels.csv"
    with file.open("w") as lines:
        labels = ["true", "True", "TRUE", 1, 1.0, "false", "False ", 0, 0.0]
        csv.writer(lines).writerows(
            [("prompt", "completion", "label")] + [("q", "a", one) for one in labels]
        )
    assert load(file, KTO).label_counts() == (5, 4)


def test_a_table_may_mix_pairs_and_labelled_rows(load, tmp_path):
    empty = dict.fromkeys([*PAIR, "completion", "label"])
    rows = [empty | PAIR, empty | {"prompt": "q", "completion": "a", "label": False}]
    assert load(write_parquet(tmp_path / "mixed.parquet", rows), KTO).label_counts() == (1, 2)


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        ({"prompt": "q", "completion": "a", "label": 1}, [], "column label.*preference.loss=kto"),
        ({"prompt": "q", "completion": "a", "label": -1}, [KTO], "column label: it must be true"),
        ({"prompt": "q", "completion": "a", "label": None}, [KTO], "column label: it must be true"),
        ({"prompt": "q", "completion": "a"}, [KTO], "column label: it is missing"),
        ({"prompt": "q", "chosen": "a", "rejcted": "b"}, [], "Did you mean rejcted"),
        ({"chosen": reply("a"), "rejected": reply("b")}, [], "data.prompt_key"),
        (WHOLE_SIDES, ["data.prompt_key=ask"], "column ask: it is missing"),
        (PAIR | {"prompt": chat([{"type": "image", "image": "a.png"}])}, [], "only from text"),
        (PAIR | {"images": ["a.png"]}, [], "only from text"),
        ({"chosen": "q a", "rejected": "q b"}, ["data.apply_chat_template=true"], "cannot tell"),
        (
            {"prompt": chat("a", "b", "c")} | TEXT_SIDES,
            ["data.apply_chat_template=false"],
            "needs a chat template",
        ),
    ],
)
def test_a_malformed_row_is_refused_even_if_bad_pairs_are_dropped(load, row, overrides, expected):
    with pytest.raises(UserError, match=f"rows.jsonl, row 1, .*{expected}"):
        load([row], "data.filter_bad_pairs=true", *overrides)


BAD_PAIRS = [
    ("the sides are equal", PAIR | {"rejected": " yes"}),
    ("the sides are equal", {"chosen": chat("q", "a"), "rejected": chat("q", "a")}),
    ("the sides are equal", {"chosen": "q a", "rejected": "q a"}),
    (
        "tokenizer makes the sides equal",
        {"prompt": "q", "chosen": reply("a", name="x"), "rejected": "a"},
    ),
    ("different prompts", {"chosen": chat("q", "a"), "rejected": chat("r", "b")}),
    (
        "different prompts",
        {"chosen": chat("q", "a", "r", "b"), "rejected": chat("q", "a", "s", "c")},
    ),
    ("different prompts", HH | {"rejected": "\n\nHuman: r\n\nAssistant: no"}),
    ("different prompts", {"chosen": "one a", "rejected": "other b"}),
    ("another prompt", {"prompt": "r"} | WHOLE_SIDES),
    ("another prompt", {"prompt": [{"role": "system", "content": "s"}, *chat("q")]} | WHOLE_SIDES),
    ("ends with one of the sides", {"messages": chat("q", "yes")} | TEXT_SIDES),
    ("a side is empty", PAIR | {"chosen": " "}),
    ("a side is empty", PAIR | {"rejected": None}),
    ("a side is empty", {"chosen": chat("q", ""), "rejected": chat("q", "b")}),
    ("a side is empty", {"chosen": chat("q"), "rejected": chat("q", "b")}),
    ("a side is empty", HH | {"rejected": "\n\nHuman: q\n\nAssistant: "}),
    ("the prompt is empty", PAIR | {"prompt": ""}),
    ("=60 makes the sides equal", {"prompt": "q", "chosen": "a" * 70, "rejected": "a" * 71}),
    ("=60 leaves a side without a token", PAIR | {"prompt": "q" * 60}),
]


@pytest.mark.parametrize("entry", ["dpo", "rm"])
def test_all_bad_pairs_are_named_together_or_dropped_and_counted(load, entry, monkeypatch):
    monkeypatch.setattr("trainer.data.prompts.MEASURED_AT_START", 1)
    monkeypatch.setattr("trainer.data.preferences.ROWS_AT_ONCE", 7)
    rows = [*(row for _, row in BAD_PAIRS), PAIR]
    cut = ["data.max_length=60", "data.truncation=right"]
    with pytest.raises(UserError) as raised:
        load(rows, *cut, entry=entry)
    *named, total = raised.value.problems
    for number, (line, (fault, _)) in enumerate(zip(named, BAD_PAIRS, strict=True), start=1):
        assert f"rows.jsonl, row {number}: " in line
        assert fault in line
    assert "19 of 20 train examples" in total
    assert "data.filter_bad_pairs=true" in total
    kept = load(rows, *cut, "data.filter_bad_pairs=true", entry=entry)
    assert [kept.row_in_data(row) for row in range(len(kept))] == [19]
    assert "5 of 20 examples are dropped, since a side is empty" in "".join(kept.summary())


def test_the_problems_of_both_splits_come_together(load, tmp_path):
    held_out = tmp_path / "val.jsonl"
    held_out.write_text(json.dumps(PAIR | {"chosen": ""}))
    with pytest.raises(UserError, match=r"(?s)rows.jsonl, row 1: .*max_length.*val.jsonl, row 1"):
        load([PAIR], "data.max_length=3", f"data.val_files={held_out}")


@pytest.mark.parametrize(
    ("where", "limit", "expected"),
    [
        ("right", 9, both("abcdef", "[[12]]", "[[5$]]")),
        ("left", 8, both("def", "[[1234$]]", "[[5$]]")),
        ("middle", 9, both("aef", "[[1234$]]", "[[5$]]")),
        ("left", 5, both("ef", "[[34$]]", "[[5$]]")),
    ],
)
def test_both_sides_keep_one_prompt_when_cut(load, where, limit, expected):
    row = {"prompt": "abcdef", "chosen": "1234", "rejected": "5"}
    assert shown(load([row], f"data.max_length={limit}", f"data.truncation={where}")) == expected


def test_overlong_rows_can_be_dropped_and_huge_ones_cut(load):
    rows = [PAIR | {"rejected": "n" * 300_000}, PAIR]
    assert len(load(rows, "data.filter_overlong_prompts=true")) == 1
    batch = load(rows, "data.truncation=right", "data.max_length=9").batch([0])
    assert [len(ids) for ids in token_lists(batch)] == [7, 9]


def test_rows_with_one_prompt_have_identities_of_their_own(load):
    swapped = PAIR | {"chosen": PAIR["rejected"], "rejected": PAIR["chosen"]}
    assert len({*load([PAIR, swapped, PAIR]).identities()["row"].tolist()}) == 2


TEXTS = st.text("ab \n.\u4e00", max_size=8)


@settings(derandomize=True, max_examples=200)
@given(TEXTS, TEXTS, TEXTS)
def test_an_implicit_prompt_loses_nothing_and_leaves_both_a_reply(start, first, second):
    texts = [start + first, start + second]
    try:
        prompt, rests = split_texts(*texts)
    except BadPairError:
        words = [text.split() for text in texts]
        assert texts[0] == texts[1] or min(map(len, words)) < 2 or len(start.split()) < 2
        return
    assert [prompt + rest for rest in rests] == texts
    assert prompt.strip()
    assert all(rest.strip() for rest in rests)
    assert not any(
        (prompt[-1] + rest[0]).isalpha() and rest.isascii() and prompt[-1] in "ab" for rest in rests
    )


SAID = st.text('ab \n"[\u4e00', max_size=4)
WRITERS = {
    "explicit": lambda ask, *sides: {"prompt": chat(ask), **named(map(reply, sides))},
    "implicit": lambda ask, *sides: named(chat(ask, side) for side in sides),
    "both": lambda ask, *sides: {"prompt": ask, **named(chat(ask, side) for side in sides)},
    "stored": lambda ask, *sides: named(json.dumps(chat(ask, side)) for side in sides),
    "sharegpt": lambda ask, *sides: {"conversations": chat(ask), **named(map(gpt, sides))},
}


def named(sides):
    return dict(zip(("chosen", "rejected"), sides, strict=True))


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(sorted(WRITERS)), SAID, SAID, SAID), min_size=20))
def test_each_row_is_either_trained_as_written_or_bad(tmp_path_factory, model, drawn):
    drawn = [("explicit", "q", "yes", "no"), *drawn]
    rows = [WRITERS[layout](*texts) for layout, *texts in drawn]
    folder = tmp_path_factory.mktemp("rows")
    kept = splits_of(folder, model, rows, "data.filter_bad_pairs=true")[0]
    expected = [
        f"{U}{ask}{E}\n{A}{side}{E}\n"
        for _, ask, *sides in drawn
        if all(map(str.strip, [ask, *sides])) and sides[0] != sides[1]
        for side in sides
    ]
    trained = token_lists(kept.batch(list(range(len(kept)))))
    assert list(map(kept.tokenizer.backend.decode, trained)) == expected


LENGTHS = st.integers(1, 12)


@settings(derandomize=True, max_examples=100)
@given(LENGTHS, LENGTHS, LENGTHS, st.integers(2, 20), st.sampled_from(["left", "right", "middle"]))
def test_a_cut_fits_and_takes_no_more_than_it_must(prompt, chosen, rejected, limit, where):
    sides = [[Reply(list(range(length)), [True] * length)] for length in (chosen, rejected)]
    whole = PairTokens(list(range(prompt)), dict(enumerate(sides)))
    cut = whole.cut(limit, where)
    if where == "right" and prompt >= limit:
        assert not any(cut.sides.values())
        return
    assert cut.prompt
    assert cut.longest == min(limit, whole.longest)
    if where != "right" and max(chosen, rejected) < limit:
        assert cut.sides == whole.sides
