"""Agents that play the environments of other libraries."""
