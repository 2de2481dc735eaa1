"""Places where KV blocks are kept beyond the device. tier.py says what one must do."""
