"""Anthropic's Messages API. docs/anthropic.md says what it takes."""
