"""What the terminal shows: progress bars, headline metrics and the findings of checks."""
