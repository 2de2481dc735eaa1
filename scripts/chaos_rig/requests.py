"""A seeded mix of requests, with every kind of state that a replay has to rebuild."""

import random
from dataclasses import dataclass

from launch import Json

from greenroom.cli.bench.workloads import Synthetic

MAX_MODEL_LEN = 2048
_PREFIXES = 6
_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "kind": {"enum": ["river", "mountain", "city"]},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "minItems": 8},
    },
    "required": ["name", "kind", "sizes"],
    "additionalProperties": False,
}
_CONSTRAINTS = ({"json": _RECORD}, {"regex": r"([a-z]{2,8} ){12,40}and that is all\."})
# Some lie within a token and some across two, so text is held back when an engine dies.
_STOPS = ("the", "tion", "e t", "s a", ", and", "ing ", "\n\n")


@dataclass(frozen=True)
class Request:
    number: int
    path: str
    body: Json
    hangs_up_after: int | None  # tokens


def make_requests(count: int, seed: int, vocab_size: int) -> list[Request]:
    return [_request(number, seed, range(3, min(vocab_size, 20_000))) for number in range(count)]


def _request(number: int, seed: int, vocabulary: range) -> Request:
    rng = random.Random(f"{seed}/request {number}")

    def sometimes(share: float) -> bool:
        return rng.random() < share

    body: Json = {"max_tokens": rng.randint(32, 192), "seed": rng.getrandbits(32), "temperature": 0}
    if sometimes(0.65):
        body["temperature"] = rng.choice([0.7, 1.0, 1.3])
        body |= rng.choice([{}, {"top_k": 20}, {"top_p": 0.9}, {"min_p": 0.05}])
        body["n"] = rng.choice([1, 1, 1, 2, 3])
    if sometimes(0.3):
        body |= {"repetition_penalty": 1.2, "presence_penalty": 0.4, "frequency_penalty": 0.3}
    if sometimes(0.2):
        body["structured_outputs"] = rng.choice(_CONSTRAINTS)
    elif sometimes(0.25):
        body |= {"stop": rng.sample(_STOPS, 2), "min_tokens": rng.randint(0, 24)}
    else:
        body["ignore_eos"] = sometimes(0.7)
    if sometimes(0.15):
        body["prompt_cache_key"] = f"session {rng.randrange(4)}"
    hangs_up_after = rng.randint(1, 24) if sometimes(0.08) else None
    with_logprobs, own = sometimes(0.6), f"own {number}"

    if sometimes(0.15):
        body["messages"] = [{"role": "user", "content": Synthetic(((own, rng.randint(4, 40)),)).text(seed)}]
        body |= {"logprobs": True, "top_logprobs": 2} if with_logprobs else {}
        return Request(number, "/v1/chat/completions", body, hangs_up_after)
    runs = [(own, rng.randint(300, 900) if sometimes(0.15) else rng.randint(1, 60))]
    if sometimes(0.35):
        runs.insert(0, (f"prefix {rng.randrange(_PREFIXES)}", rng.randint(64, 400)))
    elif sometimes(0.2):
        body["prompt_logprobs"] = 1
    body["prompt"] = Synthetic(tuple(runs)).token_ids(seed, vocabulary)
    body |= {"logprobs": 2} if with_logprobs else {}
    return Request(number, "/v1/completions", body, hangs_up_after)
