"""Attention over packed sequences, on one rank or across several."""
