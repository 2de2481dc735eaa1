"""Text in, tokens out, and back again."""
