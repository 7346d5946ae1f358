"""Have the Tandem on PYTHONPATH evaluate into the folder that you name, and resume a run.

README.md says how to run it.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

MODEL = Path(__file__).parent / "format_7" / "model"
REWARD = """def compute_score(solution_str):
    return sum(character.isascii() and character.isalpha() for character in solution_str) / 2
"""
COMMON = [
    "data={val_files:val.jsonl,max_prompt_length:32,max_response_length:8}",
    "custom_reward_function.path=reward.py",
    "reward.num_workers=1",
    "actor_rollout_ref.model.path=model",
    "actor_rollout_ref.rollout={name:hf,n:4,val_kwargs:{n:2,temperature:1}}",
    "trainer={device:cpu,launcher:local,precision:fp32,n_gpus_per_node:1}",
]
TRAINING = [
    "data={train_files:val.jsonl,train_batch_size:4}",
    "algorithm.adv_estimator=grpo",
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "trainer={default_local_dir:resumed,val_before_train:false}",
]


def run(module, *arguments):
    subprocess.run([sys.executable, "-m", f"trainer.{module}", *COMMON, *arguments], check=True)


def keep_only(folder, *names):
    for entry in Path(folder).iterdir():
        if entry.name not in names:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


if __name__ == "__main__":
    shutil.copytree(MODEL, "model", dirs_exist_ok=True)
    Path("reward.py").write_text(REWARD)
    Path("val.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Say {n}"}) + "\n" for n in range(4))
    )
    for name in sys.argv[1:]:
        if name == "resumed":
            run("main_ppo", *TRAINING, "trainer.total_training_steps=1")
            Path("reward.py").write_text(REWARD.replace("/ 2", "/ 4"))
            run("main_ppo", *TRAINING, "trainer.total_training_steps=2")
            keep_only(name, "run.json", "metrics.jsonl", "provenance.json")
        else:
            run("evaluate", f"--out={name}")
            keep_only(name, "results.json", "samples.jsonl", "provenance.json")
