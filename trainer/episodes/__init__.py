"""Turn prompts into scored episodes."""
