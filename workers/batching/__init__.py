"""Split a batch into micro-batches, and pack each into one sequence."""
