"""What training and generation both need to know of a model: its files, architecture and vision
tower."""
