"""Actors, the messages between them, and the links that carry those between hosts."""
