"""The report: what it shows of runs, the page that shows it, and the server that follows them."""
