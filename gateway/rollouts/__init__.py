"""The routes with which a trainer or an operator pauses a model, or changes its weights and adapters."""
