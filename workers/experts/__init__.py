"""Mixtures of experts: grouped products, expert parallelism, adapters on experts, and routing
replay."""
