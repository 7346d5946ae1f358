"""What training and generation both need of a model: its files, architecture and vision tower."""
