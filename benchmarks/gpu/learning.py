"""The whole loop on a toy task: it must learn, save, and go on from its checkpoint."""

import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.gpu.machine import device
from config.load import load_config
from config.schema import ACTOR, MODEL, REF, ROLLOUT
from trainer.run.launch import launch

STEPS = (16, 20)
"""Before and after the resume."""
RESPONSE_TOKENS = 6
OFFLOAD = "{param_offload:true,optimizer_offload:true}"
RECIPES = {
    "grpo": [],
    "ppo with offload": [
        "algorithm.adv_estimator=gae",
        "critic.optim.lr=1e-3",
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.fsdp_config={OFFLOAD}",
        f"critic.fsdp={OFFLOAD}",
        f"{REF}.fsdp_config.param_offload=true",
    ],
    "lora": [f"{MODEL}.lora_rank=16", f"{ACTOR}.optim.lr=1e-2"],
    "qlora with offload": [
        f"{MODEL}.lora_rank=16",
        f"{MODEL}.load_in_4bit=true",
        f"{ACTOR}.optim.lr=1e-2",
        f"{ACTOR}.fsdp_config={OFFLOAD}",
    ],
    "fp16": ["trainer.precision=fp16"],
}
REWARD = f"""
def compute_score(solution_str):
    letters = sum(character.isascii() and character.isalpha() for character in solution_str)
    return letters / {RESPONSE_TOKENS}
"""
LEAST_GAIN, LARGEST_GAP = 0.2, 0.1


def check_learning(recipe: str, model: Path, folder: Path, *overrides: str) -> dict[str, Any]:
    """The reward is the share of letters in the response."""
    folder.mkdir()
    (folder / "reward.py").write_text(REWARD)
    (folder / "train.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Say {n}", "answer": "a"}) + "\n" for n in range(64))
    )
    line = [
        f"data.train_files={folder}/train.jsonl",
        "data.train_batch_size=8",
        "data.max_prompt_length=32",
        f"data.max_response_length={RESPONSE_TOKENS}",
        f"custom_reward_function.path={folder}/reward.py",
        f"{MODEL}.path={model}",
        f"{ACTOR}.optim.lr=5e-3",
        f"{ROLLOUT}.n=8",
        f"{ROLLOUT}.name=hf",
        "algorithm.adv_estimator=grpo",
        "reward.num_workers=1",
        "trainer.logger=[]",
        "trainer.launcher=local",
        f"trainer.device={device()}",
        f"trainer.default_local_dir={folder}/run",
        *RECIPES[recipe],
        *overrides,
    ]
    for steps in STEPS:
        launch(load_config([*line, f"trainer.total_training_steps={steps}"]))
    logged = [
        json.loads(text)["data"]
        for text in (folder / "run" / "metrics.jsonl").read_text().splitlines()
    ]
    rewards = [step["critic/score/mean"] for step in logged]
    first = statistics.mean(rewards[:2])
    resumed = rewards[STEPS[0]]
    last = statistics.mean(rewards[-2:])
    gap = max(step["rollout_corr/log_prob_abs_diff"] for step in logged)
    failures = {
        "the reward did not rise": not last > first + LEAST_GAIN,
        "the resumed run lost what had been learnt": not resumed > first + LEAST_GAIN / 2,
        "the engine's log-probs are not the trainer's": not gap < LARGEST_GAP,
    }
    figures = {
        "first_reward": first,
        "reward_after_resume": resumed,
        "last_reward": last,
        "largest_log_prob_gap": gap,
    }
    return figures | {"failures": [text for text, is_so in failures.items() if is_so]}
