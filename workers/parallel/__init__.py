"""An engine of several ranks: tensor, pipeline and context parallelism. Start at ops.py."""
