"""What is sent and when: made-up prompts, and the times at which requests arrive."""

import random
from dataclasses import dataclass, replace
from typing import Any

# Most tokenizers spend one token on each of these, with its leading space.
_WORDS = """
    air area art back bird boat book box car case city class day door end eye face fact field fire fish
    food game girl group hand head hill home hour house idea job king land law life light line man map
    money moon music name night page paper part place plan point power rain river road rock room sea
    ship side song star story sun table team time town tree view voice wall water week wind word work year
    """


@dataclass(frozen=True)
class Synthetic:
    """A prompt as runs of random tokens. Runs of one name begin alike, which is how prefixes are shared.

    The tokens are made only when the request is sent, since a whole trace holds over a hundred million.
    """

    runs: tuple[tuple[str, int], ...]  # (name, length)

    def token_ids(self, seed: int, choices: range) -> list[int]:
        return [
            token
            for name, length in self.runs
            for token in random.Random(f"{seed}/{name}").choices(choices, k=length)
        ]

    def text(self, seed: int) -> str:
        words = _WORDS.split()
        return " ".join(words[index] for index in self.token_ids(seed, range(len(words))))


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]


@dataclass(frozen=True)
class Request:
    prompt: Synthetic | Conversation | str | list[int]
    max_tokens: int
    arrival: float = 0.0  # seconds from the start of the run


def random_requests(*, requests: int, input_len: int, output_len: int) -> list[Request]:
    return [Request(Synthetic(((f"own {index}", input_len),)), output_len) for index in range(requests)]


def shared_prefix_requests(
    *, requests: int, input_len: int, output_len: int, prefix_len: int, prefixes: int
) -> list[Request]:
    return [
        Request(
            Synthetic(((f"prefix {index % prefixes}", prefix_len), (f"own {index}", input_len))), output_len
        )
        for index in range(requests)
    ]


def poisson_arrivals(requests: list[Request], rate: float, seed: int) -> list[Request]:
    """Independent arrivals at a mean rate have exponential gaps."""
    generator, clock, timed = random.Random(f"{seed}/arrivals"), 0.0, []
    for request in requests:
        timed.append(replace(request, arrival=clock))
        clock += generator.expovariate(rate)
    return timed
