"""Scoring: the built-in scorers, users' reward functions, and the processes that run them."""
