"""Checkpoints, resuming, locks and ranks. This package is independent of the model architecture."""
