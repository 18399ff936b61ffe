"""Numerical kernels: matrix products, the LSTM cell, the softmax, sequence packing and precision selection.

This package does not depend on the dialogue modules.
"""
