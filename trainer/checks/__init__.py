"""Find the mistakes in a launch before any model loads."""
