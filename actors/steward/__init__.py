"""The steward: pauses a model, puts it to sleep, and changes its weights and adapters."""
