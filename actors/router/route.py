"""The router's log of one sequence, from which any engine can go on with it."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from greenroom.transport.messages import Output, Placed, Source, Submit


@dataclass(slots=True, eq=False)
class Route:
    submit: Submit  # as the tokenizer sent it
    heard_at: float  # when it came, and then when it last gave output
    generated: list[int] = field(default_factory=list)
    num_scored: int = 0
    model_key: bytes | None = None  # of the engine that began its answer. No other could go on exactly
    is_held: bool = False
    has_begun: bool = False  # some engine has had it

    scheduler: str | None = None  # of the engine that has it
    attempt_id: int = 0  # that engine's name for it, so that an earlier attempt's output is never taken
    resumed_at: int = 0  # the tokens that it had generated before this attempt
    untold: list[tuple[float, Placed]] = field(default_factory=list)  # each attempt since its last output

    # Since it last progressed: the engines that died while they may have been running it, and how many of
    # them ran nothing else.
    deaths: list[str] = field(default_factory=list)
    deaths_alone: int = 0

    @property
    def token_ids(self) -> list[int]:
        return self.submit.token_ids + self.generated if self.generated else self.submit.token_ids

    @property
    def has_progressed(self) -> bool:
        """After an output. An attempt's first token comes from its prefill, and shows nothing of decoding."""
        return len(self.generated) != self.resumed_at + 1

    @property
    def scores_prompt(self) -> bool:
        """Whether logits are still owed within its prompt, which no block can stand in for."""
        return self.submit.sampling.prompt_logprobs is not None and not self.generated

    def attempt(self, source: Source | None, context: int) -> Submit:
        self.resumed_at, self.has_begun = len(self.generated), True
        return replace(
            self.submit,
            max_tokens=min(self.submit.max_tokens, context - len(self.submit.token_ids)),
            sequence_id=self.attempt_id,
            token_ids=self.token_ids,
            num_generated=len(self.generated),
            num_scored=self.num_scored,
            source=source,
        )

    def tell(self, now: float) -> list[Placed]:
        untold, self.untold = self.untold, []
        return [replace(placed, ago_s=now - at) for at, placed in untold]

    def is_cut_short(self, output: Output) -> bool:
        """Whether this output, once logged, ends it only because its engine's context is full."""
        return output.finish_reason == "length" and len(self.generated) < self.submit.max_tokens

    def log(self, output: Output) -> None:
        assert output.error or output.first_index == len(self.generated), "a token was lost or repeated"
        self.generated += output.token_ids
        if output.prompt_scores:
            self.num_scored += len(output.prompt_scores)
