"""Chats: their prompts, and the reasoning and tool calls in their answers."""
