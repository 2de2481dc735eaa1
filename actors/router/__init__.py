"""The router: places each sequence on one of a model's engines, and on another if that one dies."""
