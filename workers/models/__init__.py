"""Load a transformers model under FSDP2, and compute its outputs for each token."""
