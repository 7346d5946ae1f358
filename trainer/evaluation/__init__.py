"""Score a model on held-out rows, during a run or by itself."""
