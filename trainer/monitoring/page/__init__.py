"""The HTML page that `tandem report` writes."""
