"""The stored formats: run folders, checkpoints and saved episodes."""
