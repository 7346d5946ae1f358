"""Mixtures of experts: grouped products, expert parallelism, adapters and routing replay."""
