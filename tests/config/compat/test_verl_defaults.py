"""The default configs in verl 0.9.1's wheel."""

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from config.errors import UserError
from config.load import interpret
from config.show import flattened
from tests.support.launches import ACTOR, REQUIRED, ROLLOUT, config_with, job_of
from tests.support.peers import VERL, needs_peers

CONFIGS = VERL / "trainer" / "config"


def defaults(name):
    with initialize_config_dir(str(CONFIGS), version_base="1.3"):
        return dict(flattened(OmegaConf.to_container(compose(name))))


@needs_peers
def test_a_copy_of_the_default_config_launches():
    config = job_of(
        f"--config-path={CONFIGS}",
        "--config-name=_generated_ppo_trainer",
        *REQUIRED,
        "critic.model.path=m",
    )
    assert config.rollout.name == "auto"
    assert config.actor.optim.lr == 1e-6
    assert config.rollout.tensor_model_parallel_size == 2


@needs_peers
@pytest.mark.parametrize(
    ("name", "entry"), [("_generated_ppo_trainer", "ppo"), ("sft_trainer_engine", "sft")]
)
def test_every_key_passes_at_its_default_and_none_is_a_typo_at_another_value(name, entry):
    written = defaults(name)
    assert interpret(written, entry)[1] == []
    changed = {
        key: not value if isinstance(value, bool) else "other" for key, value in written.items()
    }
    unknown = [problem for problem in interpret(changed, entry)[1] if "Unknown key" in problem]
    assert unknown == []


@pytest.mark.parametrize(
    ("override", "feature"),
    [
        (f"{ROLLOUT}.quantization_config_file=a.json", "a file of quantisation settings"),
        (f"{ACTOR}.optim.optimizer=SGD", "an optimizer other than AdamW"),
        (f"{ACTOR}.optim.override_optimizer_config.eps=1e-15", "further optimizer arguments"),
        ("actor_rollout_ref.model.lora.rank=8", "Megatron's LoRA settings"),
    ],
)
def test_another_value_is_refused_by_name(override, feature):
    with pytest.raises(UserError, match=f"asks for {feature}, which Tandem does not offer"):
        config_with(override)


@pytest.mark.parametrize("name", ["a", "a.yml"])
def test_a_yml_file_gets_its_cause(tmp_path, name):
    (tmp_path / "a.yml").touch()
    with pytest.raises(UserError, match=r"only files that end in \.yaml\. Rename a\.yml"):
        job_of(f"--config-path={tmp_path}", f"--config-name={name}")
