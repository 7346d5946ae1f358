"""What runs an episode of several turns: agents, tools and adapters for other libraries."""
