"""Distils an EAGLE-3 head from a model's answers and hidden states."""
