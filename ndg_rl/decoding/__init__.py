"""Decoding methods that generate replies from a model: greedy, sampling, beam search and MMI."""
