"""Records of requests: making them, reading them, and running one again."""
