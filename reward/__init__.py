"""Scoring and tools: the built-in scorers, users' reward functions and tools, and the processes
that run them."""
