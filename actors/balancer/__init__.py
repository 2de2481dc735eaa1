"""Places a model's experts on its expert workers."""
