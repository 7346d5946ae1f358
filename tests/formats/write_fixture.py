"""Have the Tandem on PYTHONPATH write a fixture into the current folder.

README.md says how to run it.
"""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file

from tests.support.models import architecture, byte_tokenizer

STOP_STEP = 2
# These depend on the weights, the optimizer and the driver's state, and not on time or on how work
# is split.
RECORDED_METRICS = re.compile(
    r"(actor|critic)/(lr|grad_norm|pg_loss|vf_loss|ppo_kl|entropy|reward_kl_penalty.*)"
    r"|(critic/(score|values|returns)|prompt_length|response_length|reward/letters)/mean"
    r"|partial/.*|rollout_budget/.*|rollout_corr/log_prob_abs_diff|actor/sampler_top_mass"
)
REWARD = """def compute_score(solution_str):
    letters = sum(character.isascii() and character.isalpha() for character in solution_str)
    return {"score": letters / 6, "letters": letters}
"""
COMMON = [
    "data={train_files:train.jsonl,val_files:val.jsonl,train_batch_size:4,max_prompt_length:32,max_response_length:8}",
    "custom_reward_function.path=reward.py",
    "reward.num_workers=1",
    "actor_rollout_ref.model.path=model",
    "actor_rollout_ref.rollout={name:hf,n:4}",
    "actor_rollout_ref.actor={ppo_mini_batch_size:2,optim:{lr:1e-2,lr_scheduler_type:cosine}}",
    "actor_rollout_ref.actor.kl_loss_coef=0.1",  # This has no effect, so each run stores a warning.
    "trainer={device:cpu,precision:fp32,n_gpus_per_node:1,total_training_steps:4,sampled_groups:1}",
]
RUNS = {
    "ppo": [
        "algorithm={adv_estimator:gae,use_kl_in_reward:true,kl_ctrl:{type:adaptive,horizon:50,kl_coef:0.1}}",
        "critic.optim.lr=1e-2",
        "trainer.save_episodes=[2,3,4]",
    ],
    "lora_partial": [
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.model={lora_rank:2,target_modules:[v_proj]}",
        "actor_rollout_ref.rollout.partial.enable=true",
    ],
    "budget": [
        "algorithm={adv_estimator:grpo,rollout_budget:{enable:true}}",
        "actor_rollout_ref.model={lora_rank:2,target_modules:[v_proj]}",
        "data.max_response_length=1",  # Many groups then have no signal.
    ],
    "fp16": ["algorithm.adv_estimator=grpo", "trainer.precision=fp16"],
    "mix": [
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.model={lora_rank:2,target_modules:[v_proj]}",
        "actor_rollout_ref.rollout.partial.enable=true",
        "environments.plain.weight=3",
        "environments.cold.actor_rollout_ref.rollout={n:2,temperature:0.5}",
        "environments.cold.data.val_fraction=0.1",
    ],
    "centering": [
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.actor.policy_loss={loss_mode:score_centering,centering_ratio_max:1.05}",
        "actor_rollout_ref.rollout.partial.enable=true",
    ],
}
# This loss overflows, and so leaves a scale at which the resumed run is far from overflowing.
UNTIL_THE_STOP = {"fp16": ["actor_rollout_ref.actor.entropy_coeff=1000"]}
# In fp16, another CPU rounds differently enough to sample other tokens.
RECORDED_IN_FP16 = re.compile(r"actor/(lr|loss_scale|overflows)")


def write_inputs():
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    config = architecture(
        "llama", **sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.3
    )
    model = tf.AutoModelForCausalLM.from_config(config)
    # With many stop tokens, responses differ in length, so partial rollouts leave some unfinished.
    model.generation_config.eos_token_id = list(range(258, 320))
    model.save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    Path("reward.py").write_text(REWARD)
    prompts = {"train": [f"Say {number}" for number in range(24)], "val": ["Write"]}
    for split, texts in prompts.items():
        Path(f"{split}.jsonl").write_text(
            "".join(json.dumps({"prompt": text}) + "\n" for text in texts)
        )


def command(module, *arguments):
    return [sys.executable, "-m", f"trainer.{module}", *arguments]


def train_until_stop_step(name, overrides):
    metrics = Path(name, "metrics.jsonl")
    with subprocess.Popen(command("main_ppo", *overrides)) as driver:
        while driver.poll() is None:
            if metrics.exists() and f'"step": {STOP_STEP},' in metrics.read_text():
                break
            time.sleep(0.001)
        driver.terminate()
    assert driver.returncode == 75
    assert Path(name, f"global_step_{STOP_STEP}").is_dir(), (
        "The signal came a step late. Start again."
    )
    # These hold the host's name and process ids, and no later run reads them.
    shutil.rmtree(Path(name, "logs"))
    Path(name, ".lock").unlink()


def record_run(name):
    """Leave the stopped run in the folder `name`. Return what exporting and resuming it gave."""
    overrides = [*COMMON, *RUNS[name], f"trainer.default_local_dir={name}"]
    train_until_stop_step(name, [*overrides, *UNTIL_THE_STOP.get(name, [])])

    subprocess.run(command("export", name, "exported", "--dtype=fp32"), check=True)
    weight_sums = {
        key: tensor.sum().item() for key, tensor in load_file("exported/model.safetensors").items()
    }
    shutil.rmtree("exported")

    shutil.copytree(name, "resumed")
    subprocess.run(command("main_ppo", *overrides, "trainer.default_local_dir=resumed"), check=True)
    metrics, recorded = {}, RECORDED_IN_FP16 if name == "fp16" else RECORDED_METRICS
    for line in map(json.loads, Path("resumed/metrics.jsonl").read_text().splitlines()):
        if (step := line["step"]) > STOP_STEP:
            metrics[step] = {
                key: value for key, value in line["data"].items() if recorded.fullmatch(key)
            }
    for step in metrics:
        for file in Path("resumed/episodes").glob(f"step_{step}.npz"):
            Path("later_episodes").mkdir(exist_ok=True)
            shutil.copy(file, "later_episodes")
    shutil.rmtree("resumed")
    return {"overrides": overrides, "weight_sums": weight_sums, "metrics": metrics}


if __name__ == "__main__":
    write_inputs()
    recorded = {name: record_run(name) for name in sys.argv[1:] or RUNS}
    Path("expected.json").write_text(json.dumps(recorded, indent=1) + "\n")
    shutil.rmtree("__pycache__", ignore_errors=True)
