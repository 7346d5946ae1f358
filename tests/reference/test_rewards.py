import json
from pathlib import Path

import pytest

from reward.function import RewardFunction
from reward.scorers import default_compute_score

pytestmark = pytest.mark.reference
CASES = [
    json.loads(line)
    for line in Path(__file__).with_name("rewards.jsonl").read_text().splitlines()
    if line
]


@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: f"{case['data_source']}: {case['note'][:40]}"
)
def test_the_score_is_the_right_one(case):
    function = RewardFunction(default_compute_score, {}, batch=False, bare_is_acc=True)
    samples = [case | {"extra_info": {}}]
    [fields] = function.read(function.call(samples), samples)
    assert fields["score"] == pytest.approx(case["right_score"])
