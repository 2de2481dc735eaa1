"""The worker actor, which owns the weights and the KV tensors and runs the steps."""
