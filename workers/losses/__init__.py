"""The losses of actor and critic, with KL terms, rollout correction and distillation."""
