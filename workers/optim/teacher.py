"""The model that a student is distilled from.

It runs within each of the student's micro-batches.
"""

import torch

from config.schema import DistillationConfig
from rollout.batch import Batch
from workers.models.distillation_head import HeadInputs, TeacherOutputs
from workers.models.sharded_model import ShardedModel
from workers.models.token_model import PolicyModel


class Teacher:
    """A frozen model, a moving average of the student, or a mix of the two's logits."""

    def __init__(
        self, model: ShardedModel, student: ShardedModel, config: DistillationConfig
    ) -> None:
        self.model = model
        self.follows = config.has_ema_teacher
        self._student = student
        self._config = config

    @torch.no_grad()
    def forward(self, micro_batch: Batch) -> TeacherOutputs:
        """Run the teacher on the student's responses, under any prompts of its own."""
        config, micro_batch = self._config, micro_batch.with_columns(routed_experts=None)
        if micro_batch.teacher_prompts is not None:
            micro_batch = micro_batch.with_prompts(micro_batch.teacher_prompts)
        mixes = not config.teacher_path and config.teacher_regularization == "trust-region"
        student_weight = config.teacher_update_rate if mixes else 0.0
        mix = ((1 - student_weight, self.model), (student_weight, self._student))
        return TeacherOutputs(
            [(weight, _head_inputs(model, micro_batch)) for weight, model in mix if weight], config
        )

    def end_update(self, student_has_changed: bool) -> None:
        self.model.reshard()
        if self.follows and student_has_changed:
            self.move_towards_student(self._config.teacher_update_rate)

    @torch.no_grad()
    def move_towards_student(self, fraction: float) -> None:
        students = self._student.changing_tensors()
        for name, tensor in self.model.changing_tensors().items():
            if tensor.is_floating_point():
                tensor.lerp_(students[name].to(tensor.device, tensor.dtype), fraction)


def _head_inputs(model: ShardedModel, micro_batch: Batch) -> HeadInputs:
    """Return a model's hidden states and its head, which stays gathered until `reshard`."""
    module = model.module
    assert isinstance(module, PolicyModel)
    hidden = module.hidden_states(model.pack(micro_batch))
    head = module.network.get_output_embeddings()
    return HeadInputs(hidden, head.weight, head.bias, module.transform)
