"""OpenAI's Responses API. docs/responses.md says what it takes."""
