"""Models behind a URL, as `vllm serve` runs them."""
