"""Put a run together and drive it: the launch, the training loop, checkpoints and recovery."""
