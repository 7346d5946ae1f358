"""The training algorithms: policy gradients, SDPO and SFT."""
