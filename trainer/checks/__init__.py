"""Mistakes that can be found before any model loads."""
