"""Drafting heads: a few layers that guess further tokens from the model's own hidden states."""
