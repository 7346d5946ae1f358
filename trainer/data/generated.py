"""Synthetic data sets for `tandem prepare`.

Each function returns its rows by split, from a fixed seed.
"""

import io
import json
import random

from PIL import Image, ImageDraw

from trainer.data.examples import verl_row
from trainer.data.rows import Row

COUNTDOWN_ROWS = {"train": 327_680, "test": 1024}
EVASIONS = (
    "I would rather not say.",
    "Ask a teacher.",
    "That is hard to tell.",
    "Try it yourself.",
)
COUNTDOWN_PROMPT = (
    "Combine the numbers {numbers} into an expression whose value is {target}. Use every number "
    "exactly once, and only +, -, *, / and brackets. Reason between <think> and </think>, then "
    "give the bare expression between <answer> and </answer>, as in <answer>(7 - 3) * 5</answer>."
)


def arithmetic() -> dict[str, list[Row]]:
    """Return sums and differences of numbers below 50."""
    problems = [(f"{a} + {b}", a + b) for a in range(50) for b in range(50)]
    problems += [(f"{a} - {b}", a - b) for a in range(50) for b in range(a + 1)]
    random.Random(0).shuffle(problems)
    rows = []
    for index, (text, answer) in enumerate(problems):
        question = f"What is {text}?"
        rows.append(verl_row("arithmetic", question, str(answer), index=index, question=question))
    return {"train": rows[200:], "test": rows[:200]}


def countdown() -> dict[str, list[Row]]:
    """Return Countdown puzzles. Each is built from its solution, and none occurs twice."""
    rng, seen = random.Random(0), set()
    splits: dict[str, list[Row]] = {split: [] for split in COUNTDOWN_ROWS}
    for split, rows in splits.items():
        while len(rows) < COUNTDOWN_ROWS[split]:
            numbers = rng.choices(range(1, 100), k=rng.choice((3, 4)))
            target, solution = _combine(numbers, rng)
            if 1 <= target <= 100 and (task := (target, *sorted(numbers))) not in seen:
                seen.add(task)
                rng.shuffle(numbers)
                prompt = COUNTDOWN_PROMPT.format(numbers=numbers, target=target)
                truth = {"target": target, "numbers": numbers}
                info = {"split": split, "index": len(rows), "solution": solution}
                rows.append(verl_row("countdown", prompt, truth, **info))
    return splits


def _combine(numbers: list[int], rng: random.Random) -> tuple[int, str]:
    """Return the value and the text of a random expression that uses each number once."""
    if len(numbers) == 1:
        return numbers[0], str(numbers[0])
    cut = rng.randrange(1, len(numbers))
    (a, left), (b, right) = _combine(numbers[:cut], rng), _combine(numbers[cut:], rng)
    results = [("+", a + b), ("-", a - b), ("*", a * b)]
    if b and a % b == 0:
        results.append(("/", a // b))
    sign, value = rng.choice(results)
    return value, f"({left} {sign} {right})"


def shapes() -> dict[str, list[Row]]:
    """Return images of one shape each.

    The answer is the shape's colour, which the question does not say outright.
    """
    rng, rows = random.Random(0), []
    for index in range(1032):
        image = Image.new("RGB", (256, 256), "white")
        colour = rng.choice(("red", "green", "blue", "yellow", "purple", "black"))
        circle = (rng.randint(80, 176), rng.randint(80, 176), rng.randint(40, 76))
        ImageDraw.Draw(image).regular_polygon(
            circle, rng.choice((3, 4, 6, 60)), rng.randrange(360), colour
        )
        image.save(file := io.BytesIO(), "PNG")
        row = verl_row("shapes", "<image>What does it look like? One word.", colour, index=index)
        rows.append(row | {"images": [{"bytes": file.getvalue()}]})
    return {"train": rows[32:], "test": rows[:32]}


def products() -> dict[str, list[Row]]:
    """Return products that are too hard for a small model alone.

    The `sft` split shows how to call a calculator.
    """
    rng, rows, conversations = random.Random(0), [], []
    for index, pair in enumerate(rng.sample(range(900 * 900), 2320)):
        a, b = (100 + part for part in divmod(pair, 900))
        question = f"What is {a} times {b}?"
        rows.append(verl_row("products", question, str(a * b), index=index))
        call = json.dumps({"name": "calculate", "arguments": {"expression": f"{a} * {b}"}})
        calculated = [
            ("assistant", f"<tool_call>{call}</tool_call>"),
            ("tool", str(a * b)),
            ("assistant", f"It is {a * b}."),
        ]
        guessed = [("assistant", f"It is {a * b + rng.randint(1, 9999)}.")]
        # Two of three conversations guess, so that RL has something left to learn.
        turns = guessed if index % 3 else calculated
        messages = [{"role": role, "content": text} for role, text in [("user", question), *turns]]
        conversations.append({"messages": messages})
    return {"sft": conversations[:256], "test": rows[256:320], "train": rows[320:]}


def boxed() -> dict[str, list[Row]]:
    """Return the arithmetic questions, each with the request to box its answer.

    The `sft` split answers rightly, but follows the request only one time in three.
    """

    def with_request(row: Row) -> Row:
        question = f"{row['extra_info']['question']} Box the answer."
        truth, index = row["reward_model"]["ground_truth"], row["extra_info"]["index"]
        return verl_row("boxed", question, truth, index=index)

    splits = {split: list(map(with_request, rows)) for split, rows in arithmetic().items()}
    conversations = []
    for index, row in enumerate(splits["train"][:256]):
        truth = row["reward_model"]["ground_truth"]
        text = f"It is {truth}." if index % 3 else f"It is \\boxed{{{truth}}}."
        conversations.append({"messages": [*row["prompt"], {"role": "assistant", "content": text}]})
    return {"sft": conversations, "train": splits["train"][256:], "test": splits["test"]}


def answers() -> dict[str, list[Row]]:
    """Return the arithmetic questions for a whole pipeline. No question is in two stages.

    The `sft` split evades half of them. A pair prefers the right answer to an evasion or, one time
    in three, to a wrong number. `train` asks for a reward model's scores, and `test` for a rule's.
    """
    rng, splits = random.Random(0), arithmetic()
    rows = splits["train"]

    def reply(row: Row, kind: str) -> list[dict[str, str]]:
        truth = int(row["reward_model"]["ground_truth"])
        number = truth if kind == "right" else truth + rng.randint(1, 50)
        text = rng.choice(EVASIONS) if kind == "evasive" else f"It is {number}."
        return [{"role": "assistant", "content": text}]

    conversations = [
        {"messages": row["prompt"] + reply(row, ("right", "evasive")[index % 2])}
        for index, row in enumerate(rows[:256])
    ]
    pairs = [
        {
            "prompt": row["prompt"],
            "chosen": reply(row, "right"),
            "rejected": reply(row, "evasive" if index % 3 else "wrong"),
        }
        for index, row in enumerate(rows[256:2256])
    ]
    prompts = [row | {"reward_model": {"style": "model"}} for row in rows[2256:]]
    return {
        "sft": conversations,
        "pairs": pairs[200:],
        "test_pairs": pairs[:200],
        "train": prompts,
        "test": splits["test"],
    }


DATA_SETS = {
    "answers": answers,
    "arithmetic": arithmetic,
    "boxed": boxed,
    "countdown": countdown,
    "shapes": shapes,
    "products": products,
}
