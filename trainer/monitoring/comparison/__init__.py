"""Compare runs and evaluations: what differs between them, and which is better."""
