"""The optimizer, and the loop over a step's mini-batches."""
