"""The rule for the sums: half a point for one box, and the other half if the answer is in it."""

import re


def compute_score(solution_str: str, ground_truth: str) -> dict[str, float]:
    boxes = re.findall(r"\\boxed\{(.*?)\}", solution_str)
    has_box, is_right = float(len(boxes) == 1), float(boxes == [ground_truth])
    return {"score": (has_box + is_right) / 2, "acc": is_right, "has_box": has_box}
