"""The GPU back end. A model is recorded once as kernel launches over fixed buffers, and then replayed."""
