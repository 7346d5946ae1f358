"""Tasks that are made from a seed."""

import io
import random

from PIL import Image, ImageDraw

from trainer.data.examples import Row, verl_row

COUNTDOWN_ROWS = {"train": 327_680, "test": 1024}
COUNTDOWN_PROMPT = (
    "Combine the numbers {numbers} into an expression whose value is {target}. Use every number exactly once, and only "
    "+, -, *, / and brackets. Reason between <think> and </think>, then give the bare expression between <answer> and "
    "</answer>, as in <answer>(7 - 3) * 5</answer>."
)


def arithmetic() -> dict[str, list[Row]]:
    problems = [(f"{a} + {b}", a + b) for a in range(50) for b in range(50)]
    problems += [(f"{a} - {b}", a - b) for a in range(50) for b in range(a + 1)]
    random.Random(0).shuffle(problems)
    rows = [
        verl_row("arithmetic", (question := f"What is {text}?"), str(answer), index=i, question=question)
        for i, (text, answer) in enumerate(problems)
    ]
    return {"train": rows[200:], "test": rows[:200]}


def countdown() -> dict[str, list[Row]]:
    """Each task is made from its solution, and none occurs twice."""
    dice, seen = random.Random(0), set()
    splits: dict[str, list[Row]] = {split: [] for split in COUNTDOWN_ROWS}
    for split, rows in splits.items():
        while len(rows) < COUNTDOWN_ROWS[split]:
            numbers = dice.choices(range(1, 100), k=dice.choice((3, 4)))
            target, solution = _combine(numbers, dice)
            if 1 <= target <= 100 and (task := (target, *sorted(numbers))) not in seen:
                seen.add(task)
                dice.shuffle(numbers)
                prompt = COUNTDOWN_PROMPT.format(numbers=numbers, target=target)
                truth = {"target": target, "numbers": numbers}
                rows.append(verl_row("countdown", prompt, truth, split=split, index=len(rows), solution=solution))
    return splits


def _combine(numbers: list[int], dice: random.Random) -> tuple[int, str]:
    if len(numbers) == 1:
        return numbers[0], str(numbers[0])
    cut = dice.randrange(1, len(numbers))
    (a, left), (b, right) = _combine(numbers[:cut], dice), _combine(numbers[cut:], dice)
    results = [("+", a + b), ("-", a - b), ("*", a * b), *([("/", a // b)] if b and a % b == 0 else [])]
    sign, value = dice.choice(results)
    return value, f"({left} {sign} {right})"


def shapes() -> dict[str, list[Row]]:
    """Pictures of one shape. The answer is its colour, which the question does not ask for in so many words."""
    dice, rows = random.Random(0), []
    for index in range(1032):
        image, colour = (
            Image.new("RGB", (256, 256), "white"),
            dice.choice(("red", "green", "blue", "yellow", "purple", "black")),
        )
        circle = (dice.randint(80, 176), dice.randint(80, 176), dice.randint(40, 76))
        ImageDraw.Draw(image).regular_polygon(circle, dice.choice((3, 4, 6, 60)), dice.randrange(360), colour)
        image.save(file := io.BytesIO(), "PNG")
        row = verl_row("shapes", "<image>What does it look like? One word.", colour, index=index)
        rows.append(row | {"images": [{"bytes": file.getvalue()}]})
    return {"train": rows[32:], "test": rows[:32]}


def products() -> dict[str, list[Row]]:
    """Too hard for a small model's head. The `sft` rows show how to ask a calculator."""
    dice, rows, talks = random.Random(0), [], []
    for index, pair in enumerate(dice.sample(range(900 * 900), 2320)):
        a, b = (100 + part for part in divmod(pair, 900))
        rows.append(verl_row("products", question := f"What is {a} times {b}?", str(a * b), index=index))
        call = f'<tool_call>{{"name": "calculate", "arguments": {{"expression": "{a} * {b}"}}}}</tool_call>'
        # In two of three talks it guesses, so that RL has something left to learn.
        guess = [("assistant", f"It is {a * b + dice.randint(1, 9999)}.")]
        turns = guess if index % 3 else [("assistant", call), ("tool", str(a * b)), ("assistant", f"It is {a * b}.")]
        talks.append({"messages": [{"role": role, "content": text} for role, text in [("user", question), *turns]]})
    return {"sft": talks[:256], "test": rows[256:320], "train": rows[320:]}


DATA_SETS = {"arithmetic": arithmetic, "countdown": countdown, "shapes": shapes, "products": products}
