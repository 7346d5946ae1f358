"""Start the workers, and call them through `Model` and `Generator`."""
