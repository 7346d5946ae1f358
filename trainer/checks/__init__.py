"""Mistakes that can be found before any worker starts."""
