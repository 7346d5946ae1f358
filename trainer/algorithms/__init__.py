"""The ways to train.

Each declares the models that it needs, and says what is learnt from a step's episodes.
"""
