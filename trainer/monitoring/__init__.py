"""What a run reports: metrics, loggers, samples, warnings and the HTML report."""
