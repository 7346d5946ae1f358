"""What a launch needs of a GPU's memory, and the fastest settings that fit."""
