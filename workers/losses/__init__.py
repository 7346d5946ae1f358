"""The losses of actor and critic, with their KL terms and rollout correction."""
