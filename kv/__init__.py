"""The bookkeeping of the KV cache. The tensors themselves belong to the worker."""
