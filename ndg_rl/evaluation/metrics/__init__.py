"""Metrics of dialogues, with bootstrap confidence intervals."""
