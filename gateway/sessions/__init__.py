"""The `prompt_cache_*` fields: sessions, prewarming, and why a prompt missed the cache."""
