#!/usr/bin/env python3
"""Measures what a warm, four-level JSON schema costs in decode speed, in interleaved pairs.

.venv/bin/python scripts/grammar_cost.py URL

Each pair asks one server for an answer under the schema, then for as many free tokens, and times both
from the first token to the last. A server under --speculative off shows the cost of the masks alone.
"""

import json
import sys
import time
import urllib.request

from ratios import describe

LOADS = ((1, 24), (8, 8))  # streams, and pairs
MOST_TOKENS = 96
PROMPT = "Describe a company, one of its departments, a team in it and that team's leader, as JSON."


def record(**properties: object) -> dict[str, object]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
LEADER = record(name=TEXT, age=NUMBER, skills={"type": "array", "items": TEXT}, biography=TEXT)
TEAM = record(name=TEXT, size=NUMBER, leader=LEADER, goal=TEXT)
DEPARTMENT = record(name=TEXT, floor={"enum": ["low", "high"]}, team=TEAM, purpose=TEXT)
SCHEMA = record(company=TEXT, founded=NUMBER, department=DEPARTMENT, history=TEXT)


def decode(url: str, fields: dict[str, object]) -> tuple[int, float]:
    """Until the first answer ends: the tokens in that answer, and all answers' tokens a second."""
    body = {"messages": [{"role": "user", "content": PROMPT}], "stream": True, "return_token_ids": True}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body | fields).encode())
    lengths: dict[int, int] = {}
    with urllib.request.urlopen(request) as response:
        for line in response:
            if line.startswith(b"data: {"):
                [choice] = json.loads(line[6:])["choices"]
                is_first = choice["index"] not in lengths
                lengths[choice["index"]] = lengths.get(choice["index"], 0) + len(choice["token_ids"])
                if is_first:
                    began, before = time.perf_counter(), sum(lengths.values())
                if choice["finish_reason"]:
                    break
        return lengths[choice["index"]], (sum(lengths.values()) - before) / (time.perf_counter() - began)


def main(url: str) -> None:
    constrained = {"structured_outputs": {"json": SCHEMA}, "max_tokens": MOST_TOKENS, "temperature": 0.7}
    decode(url, constrained)
    for streams, pairs in LOADS:
        ratios = []
        for seed in range(pairs):
            common = {
                "n": streams,
                "seed": seed,
                "cache_salt": str(time.time()),
            }  # so past answers give no drafts
            length, speed = decode(url, constrained | common)
            _, free_speed = decode(
                url, {"max_tokens": length, "ignore_eos": True, "temperature": 0.7} | common
            )
            ratios.append(speed / free_speed)
        print(f"{streams} streams: {describe(ratios, 'free speed')}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
