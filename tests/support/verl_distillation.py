"""verl's own distillation losses, on padded tensors. verl itself needs packages that are absent."""

import ast
import functools
from types import SimpleNamespace

import torch

from tests.support.peers import VERL


class Settings(SimpleNamespace):
    def get(self, name, default):
        return getattr(self, name, default)


def functions_of(file, **given):
    """Run a file's function definitions, without their decorators and the file's imports."""
    functions = [
        node for node in ast.parse((VERL / file).read_text()).body if type(node) is ast.FunctionDef
    ]
    for function in functions:
        function.decorator_list = []
    source = "from __future__ import annotations\n" + "\n".join(map(ast.unparse, functions))
    exec(source, scope := {"torch": torch, "F": torch.nn.functional, **given})
    return scope


@functools.cache
def verl():
    tools = SimpleNamespace(**functions_of("utils/torch_functional.py"))
    core = functions_of("trainer/ppo/core_algos.py", verl_F=tools, AlgoConfig=dict)
    vanilla = core["compute_policy_loss_vanilla"]

    def ppo_loss(config, outputs, data, _):
        columns = data["old_log_probs"], outputs["log_probs"], data["advantages"]
        weights = data["rollout_is_weights"]
        return vanilla(*columns, data["response_mask"], config.loss_agg_mode, config, weights)

    losses = functions_of(
        "trainer/distillation/losses.py",
        agg_loss=core["agg_loss"],
        kl_penalty=core["kl_penalty"],
        ppo_loss=ppo_loss,
        no_padding_2_padding=lambda tensor, _: tensor,
        Metric=lambda *values, value=None, aggregation=None: values[1] if values else value,
        AggregationType=SimpleNamespace(MIN=0, MAX=0, MEAN=0, SUM=0),
        get_policy_loss_fn=lambda _: vanilla,
    )
    estimator = losses["compute_distillation_loss_reverse_kl_estimator"]
    top_k = losses["compute_forward_kl_topk"]
    losses["get_distillation_loss_fn"] = lambda name: top_k if "topk" in name else estimator
    on_logits = functions_of(
        "trainer/distillation/fsdp/losses.py", get_ulysses_sequence_parallel_world_size=lambda: 1
    )
    return losses["distillation_ppo_loss"], on_logits["compute_forward_kl_topk"]


def verl_loss(student_logits, teacher_logits, token_ids, data, settings, loss_agg_mode):
    """Return the loss and its metrics.

    `data` has the mask and the other columns, in verl's names.
    """
    whole_loss, top_k_loss = verl()
    config = Settings(distillation_loss=Settings(**vars(settings), global_batch_info={}))
    student, teacher = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    outputs = {"log_probs": student.gather(-1, token_ids[..., None])[..., 0]}
    if settings.top_k:
        top = [
            torch.nested.as_nested_tensor(list(one), layout=torch.jagged)
            for one in teacher.topk(settings.topk)
        ]
        flat = top_k_loss(student_logits.flatten(0, 1)[None], *top, config, "thd")
        outputs |= {name: one.view(token_ids.shape) for name, one in flat.items()}
    data = data | {"dp_size": 1, "batch_num_tokens": None, "global_batch_size": None}
    data["teacher_logprobs"] = teacher.gather(-1, token_ids[..., None])
    clips = dict.fromkeys(("clip_ratio", "clip_ratio_low", "clip_ratio_high"), 0.2)
    actor = Settings(
        loss_agg_mode=loss_agg_mode, loss_scale_factor=None, global_batch_info={}, **clips
    )
    return whole_loss(actor, config, outputs, data)
