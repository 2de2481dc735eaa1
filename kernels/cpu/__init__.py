"""The native CPU back end: a model is recorded once, then replayed in one call a step."""
