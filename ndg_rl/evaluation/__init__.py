"""Evaluation of agents and rewards.

The top-level modules run an evaluation. They import from `pages`, then `audit`, `comparison` and `human`, and
then `metrics`. No subpackage imports from a top-level module.
"""
