"""Embeddings and reranking: the routes of encoders."""
