"""vLLM as an engine inside a worker's process."""
