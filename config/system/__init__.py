"""What every package needs from the operating system: limits, paths, caches and the user's Python files."""
