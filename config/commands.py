"""The commands, each with the defaults that it changes and the keys that it refuses.

`sft`, `dpo` and `rm` learn from given rows, and spell their keys as verl's SFT trainers do.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from config.compat.sft_names import (
    DEFAULTS,
    OLD_TRAINERS_DEFAULTS,
    RL_ONLY,
    from_sft_name,
    sft_name,
)
from config.key_patterns import matches, renamed
from config.schema import ACTOR, MODE, MODEL, ROLLOUT, SETTINGS
from config.schema.fields import Setting

RATE = f"{ACTOR}.optim.lr"
LORA_RATE_FACTOR = 10
"""An adapter needs about this many times the rate of full fine-tuning."""
CENTERING = "preference.center_rewards_coefficient"
PREFERENCE_COLUMNS = "data.{{chosen,rejected,completion,label,margin}_key,filter_bad_pairs}"
OF_DPO = ["preference.{loss,beta,label_smoothing,simpo_gamma,*desirable_weight}"]
OF_REWARD_MODELS = [CENTERING, "data.margin_key"]
OF_LABELS = ["data.{completion,label}_key"]
OF_SFT = [
    "data.{response_key,response_dict_keys,use_messages}",
    f"{ACTOR}.{{loss_agg_mode,loss_scale_factor}}",
]
PREFERENCE_DEFAULTS = DEFAULTS | {
    "data.prompt_key": "prompt",
    "data.train_batch_size": 64,
    "trainer.total_epochs": 1,
}
SESSION_ONLY = ["session.*", "serve.*"]
MICRO_BATCH = "{max_token_len_per_gpu,micro_batch_size_per_gpu,use_dynamic_bsz}"
OF_SESSIONS = [
    "{session.*,ray_kwargs.*,actor_rollout_ref.nccl_timeout}",
    f"{MODEL}.{{path,trust_remote_code,override_config,enable_*,lora_*,load_in_4bit,custom_*}}",
    f"{ACTOR}.{{fsdp_config.*,ppo_{MICRO_BATCH},use_dynamic_bsz}}",
    f"{ROLLOUT}.{{name,max_model_len,nnodes,n_gpus_per_node,checkpoint_engine.*,*_parallel_size}}",
    f"{ROLLOUT}.{{gpu_memory_utilization,max_num_*,enforce_eager,enable_*,free_cache_engine}}",
    f"{ROLLOUT}.{{engine_kwargs.*,quantization,log_prob_{MICRO_BATCH}}}",
    "trainer.{device,launcher,nnodes,n_gpus_per_node,v1.trainer_mode,precision,gpu_memory_gb,seed}",
    "trainer.{default_local_dir,model_check,max_restarts,ray_*,{probe,load,stall}_timeout_s}",
]
SHORT_NAMES = {"model": MODEL, "actor": ACTOR, "rollout": ROLLOUT}


@dataclass(frozen=True)
class Command:
    """A command that trains."""

    name: str
    run_name: str
    """What messages call one of its runs."""
    refused: list[str]
    """The patterns of the settings that it does not read, besides a session's."""
    defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def is_supervised(self) -> bool:
        return self.name != "ppo"

    def defaults_for(self, written: dict[str, Any]) -> dict[str, Any]:
        """Return its defaults, or those of verl's older SFT trainer if its key names the model."""
        is_older = self.name == "sft" and "model.partial_pretrain" in written
        return self.defaults | (OLD_TRAINERS_DEFAULTS if is_older else {})

    def lora_defaults(self) -> dict[str, Any]:
        if not self.is_supervised:
            return {}
        return {RATE: round(self.defaults[RATE] * LORA_RATE_FACTOR, 12)}

    def reads(self, key: str) -> bool:
        return not matches(key, [*self.refused, *SESSION_ONLY])

    def setting_of(self, spelling: str) -> str:
        """Return the RL trainer's name for one of its keys."""
        return from_sft_name(spelling) if self.is_supervised else spelling

    def spelling(self, key: str) -> str:
        return sft_name(key) if self.is_supervised else key

    def refusal(self, key: str, spelling: str) -> str:
        """Say why it takes no value for a setting that it does not read."""
        if matches(key, SESSION_ONLY):
            owner = "sessions" if SESSIONS["session"].reads(key) else "`tandem serve`"
            return f"{spelling} is a setting of {owner}, not of `tandem {self.name}`. Remove it."
        if matches(key, RL_ONLY):
            reader = "SFT" if self.name == "sft" else f"`tandem {self.name}`"
            return f"{spelling} is an RL setting, which {reader} does not read. Remove it."
        readers = [f"`tandem {name}`" for name, other in COMMANDS.items() if other.reads(key)]
        return (
            f"{spelling} is a setting of {' and '.join(readers)}, which `tandem {self.name}` does "
            "not read. Remove it."
        )

    def settings(self) -> dict[str, Setting]:
        """Return the settings that it reads, with its own names and defaults, for --help."""
        return {
            self.spelling(key): dataclasses.replace(
                declared, default=self.defaults.get(key, declared.default)
            )
            for key, declared in SETTINGS.items()
            if self.reads(key)
        }

    def own_part(self, tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        """Return nested settings without those that it refuses."""
        own = {}
        for name, value in tree.items():
            key = prefix + name
            if key in SETTINGS or not isinstance(value, dict):
                if self.reads(key) and not (key == "supervised" and self.is_supervised):
                    own[name] = value
            elif section := self.own_part(value, f"{key}."):
                own[name] = section
        return own


@dataclass(frozen=True)
class SessionCommand(Command):
    """A command that starts workers for someone else's loop. It reads few keys, by short names."""

    read: list[str] = field(default_factory=list)
    """The patterns of the settings that it reads, unless they are refused."""

    @property
    def is_supervised(self) -> bool:
        return False

    def reads(self, key: str) -> bool:
        return matches(key, self.read) and not matches(key, self.refused)

    def setting_of(self, spelling: str) -> str:
        return renamed(spelling, SHORT_NAMES.items())

    def spelling(self, key: str) -> str:
        return renamed(key, ((full, short) for short, full in SHORT_NAMES.items()))

    def refusal(self, key: str, spelling: str) -> str:
        if key.startswith("serve."):
            return f"{spelling} is a setting of `tandem serve`, not of {self.run_name}. Remove it."
        if matches(key, self.refused):
            return f"Each client of {self.run_name} chooses its own {spelling}. Remove it."
        return (
            f"{spelling} is not read by {self.run_name}, whose calls bring their own data, loss, "
            "optimizer and sampling. Remove it."
        )


# In an asynchronous mode, the engines take new requests as they run.
SESSION_DEFAULTS = {MODE: "colocate_async", "algorithm.adv_estimator": "grpo"}
SERVER_DEFAULTS = SESSION_DEFAULTS | {
    f"{MODEL}.lora_rank": 1,  # This only turns LoRA on. Each client chooses its own adapter.
    "session.max_rank": 32,
    # A pass would otherwise have to wait for every other client's samples.
    f"{ROLLOUT}.free_cache_engine": False,
    "trainer.default_local_dir": "runs/serve",
}
SESSIONS = {
    command.name: command
    for command in (
        SessionCommand("session", "a session", [], SESSION_DEFAULTS, OF_SESSIONS),
        SessionCommand(
            "serve",
            "`tandem serve`",
            [f"{MODEL}.lora_*", "trainer.seed"],
            SERVER_DEFAULTS,
            [*OF_SESSIONS, "serve.*"],
        ),
    )
}
COMMANDS = {
    command.name: command
    for command in (
        Command("ppo", "an RL run", ["preference.*", PREFERENCE_COLUMNS]),
        Command("sft", "an SFT run", [*RL_ONLY, "preference.*", PREFERENCE_COLUMNS], DEFAULTS),
        Command(
            "dpo",
            "a run of `tandem dpo`",
            [*RL_ONLY, *OF_SFT, *OF_REWARD_MODELS],
            PREFERENCE_DEFAULTS | {"algorithm.name": "dpo", RATE: 1e-6},
        ),
        Command(
            "rm",
            "a run of `tandem rm`",
            [*RL_ONLY, *OF_SFT, *OF_DPO, *OF_LABELS],
            PREFERENCE_DEFAULTS | {"algorithm.name": "rm", RATE: 1e-4},
        ),
    )
}


def command_of(supervised: bool, algorithm_name: str | None) -> Command:
    """Return the command that made a config, from the two of its values that tell."""
    return COMMANDS[(algorithm_name or "sft") if supervised else "ppo"]
