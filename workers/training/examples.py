"""A prompt with the model's answer to it."""

import hashlib

import msgspec


class Example(msgspec.Struct, frozen=True):
    key: str  # the prompt's digest, a dash, and how many lines before it had the same prompt
    prompt: list[int]
    answer: list[int]

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.answer

    @property
    def name(self) -> str:
        """Of what is computed from its tokens."""
        return hashlib.sha256(msgspec.json.encode([self.prompt, self.answer])).hexdigest()[:24]

    @property
    def prompt_digest(self) -> str:
        return self.key.partition("-")[0]
