"""An engine on transformers, for machines without vLLM."""
