"""The offloader: the tiers of KV blocks below a device's pool."""
