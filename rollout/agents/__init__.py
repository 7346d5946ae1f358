"""Multi-turn episodes: agent loops, their conversations and their tool calls."""
