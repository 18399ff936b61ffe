"""Supervised training: the dataset, the likelihood and the loop."""
