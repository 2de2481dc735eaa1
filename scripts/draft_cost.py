#!/usr/bin/env python3
"""Measures what speculation costs on text that it cannot guess, against --speculative off.

.venv/bin/python scripts/draft_cost.py URL_WITH_SPECULATION URL_WITHOUT
"""

import json
import secrets
import sys
import time
import urllib.request

from ratios import describe

# Streams, pairs and tokens a stream. Many short pairs cancel the machine's drift best, but only a
# long answer has enough text of its own to draft from.
LOADS = ((1, 120, 16), (16, 30, 20), (1, 60, 96))


def seconds(url: str, body: dict[str, object]) -> float:
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode())
    began = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        response.read()
    return time.perf_counter() - began


def main(speculating: str, plain: str) -> None:
    for streams, pairs, tokens in LOADS:
        ratios = []
        for pair in range(pairs):
            # The penalty keeps the text from repeating, while past answers keep offering guesses.
            body = {"prompt": "Once", "n": streams, "max_tokens": tokens, "seed": secrets.randbits(32)}
            body |= {"ignore_eos": True, "repetition_penalty": 2}
            times = {url: seconds(url, body) for url in (speculating, plain)[:: 1 if pair % 2 else -1]}
            ratios.append(times[plain] / times[speculating])
        print(f"{streams} streams of {tokens} tokens: {describe(ratios, 'plain speed')}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
