"""The OpenAI dialect, with the additions that clients of vLLM rely on."""
