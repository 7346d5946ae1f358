"""Start the workers, and call them through a training client and a generation client."""
