"""The recorder, which keeps a record of each request."""
