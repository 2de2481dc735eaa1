"""Weights that a trainer broadcasts through torch.distributed: both ends, and the group between them."""
