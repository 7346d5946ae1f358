"""From the user's files to prompts."""
