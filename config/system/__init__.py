"""Operating system helpers for all packages: resource limits, paths, caches and imports of the user's files."""
