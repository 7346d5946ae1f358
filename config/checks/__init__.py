"""Find settings that contradict each other or have no effect."""
