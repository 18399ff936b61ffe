"""Tests of whether a reward can be exploited, by adversarial replies or by a trained policy."""
