"""What limits the choice of a precision: the models of a launch, and vLLM on an older GPU."""

from collections.abc import Iterator
from contextlib import suppress

from config.errors import UserError
from config.findings import Finding
from config.schema import MODEL, ROLLOUT, Config, ModelConfig
from rollout.models.files import model_folder
from rollout.models.meta_model import read_architecture
from rollout.models.specs import spec_of
from workers.device_worker import DeviceInfo
from workers.roles import Roles
from workers.runtime.device import AMPERE, FP16_CURE, TURING


def models_beyond_fp16(config: Config, roles: Roles) -> Iterator[str]:
    """Yield the paths of the models whose family is known to overflow in fp16."""
    models: dict[str, tuple[ModelConfig, str]] = {
        config.model.path: (config.model, f"{MODEL}.path")
    }
    models |= {role.model.path: (role.model, role.keys.path) for role in roles.values()}
    for path, (model, key) in models.items():
        with suppress(UserError):  # Another check reports a model that cannot be read.
            architecture = read_architecture(model_folder(path, key, weights=False), model)
            if spec_of(architecture).overflows_in_fp16:
                yield path


def allows_fp16(config: Config, roles: Roles) -> bool:
    """Return whether `trainer.precision=auto` may choose fp16, on a device without bf16."""
    is_open = config.trainer.precision == "auto" and config.trainer.device == "cuda"
    return is_open and not any(models_beyond_fp16(config, roles))


def precision_problems(config: Config, roles: Roles) -> Iterator[str]:
    if config.trainer.precision != "fp16":
        return
    for path in models_beyond_fp16(config, roles):
        yield f"{path} is of a family whose activations overflow in fp16. {FP16_CURE}"


def vllm_findings(devices: list[DeviceInfo]) -> Iterator[Finding]:
    """Say what vLLM cannot do on the oldest of these GPUs."""
    oldest = min(devices, key=lambda device: device.capability)
    has = f"The {oldest.name} has compute capability {'.'.join(map(str, oldest.capability))}"
    if oldest.capability < AMPERE and oldest.precision == "bf16":
        yield Finding(
            "engine",
            "fail",
            f"{has}, and vLLM needs 8.0 for bf16. Remove trainer.precision, or set it to fp16.",
        )
    if oldest.capability < TURING:
        yield Finding(
            "engine",
            "warn",
            f"{has}, and vLLM's published builds need 7.5. Unless you have built vLLM for this "
            f"GPU, set {ROLLOUT}.name=hf.",
        )
