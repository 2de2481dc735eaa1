#!/usr/bin/env python3
"""Times embeddings and reranking: Greenroom over HTTP against sentence-transformers in this process.

.venv/bin/python scripts/encoder_speed.py [--threads N] [--rounds N] [--texts N] [serve's flags]
"""

import argparse
import base64
import contextlib
import http.client
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from greenroom.spec.machine import usable_cores

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "May I sell a modified copy of the work?"
SINGLE_CALLS = 30
REST_S = 0.1  # torch's threads spin for a while after a call, and would slow whatever is timed next

Work = Callable[[list[str]], Any]


class Client:
    def __init__(self, port: int) -> None:
        self._http = http.client.HTTPConnection("127.0.0.1", port)

    def is_healthy(self) -> bool:
        try:
            self._http.request("GET", "/health")
            return self._http.getresponse().status == 200
        except OSError:
            return False
        finally:
            self._http.close()

    def embed(self, texts: list[str]) -> Any:
        reply = self._post("/v1/embeddings", input=texts, encoding_format="base64")
        return np.stack([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply["data"]])

    def rerank(self, texts: list[str]) -> Any:
        reply = self._post("/v1/rerank", query=QUERY, documents=texts, return_documents=False)
        by_index = {each["index"]: each["relevance_score"] for each in reply["results"]}
        return np.array([by_index[index] for index in range(len(texts))])

    def _post(self, path: str, **body: object) -> Any:
        data = json.dumps(body | {"truncate_prompt_tokens": -1}).encode()
        self._http.request("POST", path, data, {"Content-Type": "application/json"})
        reply = json.load(self._http.getresponse())
        if "error" in reply:
            sys.exit(reply["error"]["message"])
        return reply


@contextlib.contextmanager
def serving(model: str, flags: list[str]) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-P", "-m", "greenroom.cli", "serve", model, "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            client = Client(port)
            while not client.is_healthy():
                if server.poll() is not None:
                    sys.exit(f"The server did not start. To see why, run: {' '.join(command)}")
                time.sleep(0.1)
            yield client
        finally:
            server.terminate()


def passages(count: int, fewest_words: int, most_words: int) -> list[str]:
    words, rng = (Path(__file__).parents[1] / "LICENSE").read_text().split(), random.Random(0)
    starts = [rng.randrange(len(words) - most_words) for _ in range(count)]
    return [" ".join(words[start : start + rng.randint(fewest_words, most_words)]) for start in starts]


def seconds_per_call(work: Work, calls: list[list[str]]) -> float:
    time.sleep(REST_S)
    began = time.perf_counter()
    for texts in calls:
        work(texts)
    return (time.perf_counter() - began) / len(calls)


def compare(label: str, ours: Work, theirs: Work, calls: list[list[str]], rounds: int) -> None:
    difference = np.abs(ours(calls[0]) - theirs(calls[0])).max()  # which also warms both up
    times: dict[Work, list[float]] = {ours: [], theirs: []}
    for round in range(rounds):
        for work in (ours, theirs) if round % 2 else (theirs, ours):
            times[work].append(seconds_per_call(work, calls))
    ratios = [other / own for own, other in zip(times[ours], times[theirs], strict=True)]
    own_ms, other_ms = (1000 * statistics.median(times[work]) for work in (ours, theirs))
    ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {label} | {own_ms:.1f} | {other_ms:.1f} | {ratio} | {difference:.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--threads", type=int, default=usable_cores(), help="for both sides")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--texts", type=int, default=128, help="in a batch")
    arguments, flags = parser.parse_known_args()
    if min(arguments.threads, arguments.rounds, arguments.texts) < 1:
        parser.error("--threads, --rounds and --texts must be at least 1")
    torch.set_num_threads(arguments.threads)
    flags += ["--threads", str(arguments.threads)]
    workloads = {
        f"{arguments.texts} texts of 5 to 180 words": [passages(arguments.texts, 5, 180)],
        f"{arguments.texts} texts of 60 words": [passages(arguments.texts, 60, 60)],  # little padding
        "one text of 5 to 12 words": [[text] for text in passages(SINGLE_CALLS, 5, 12)],
    }
    embedder, ranker = SentenceTransformer(EMBEDDER, device="cpu"), CrossEncoder(RANKER, device="cpu")
    predict = partial(ranker.predict, activation_fn=torch.nn.Sigmoid())

    print("| Work | Greenroom, ms | sentence-transformers, ms | Speed-up (range) | Largest difference |")
    print("|---|---|---|---|---|")
    with serving(EMBEDDER, flags) as client:
        for label, calls in workloads.items():
            compare(f"Embed {label}", client.embed, embedder.encode, calls, arguments.rounds)
    with serving(RANKER, flags) as client:
        for label, calls in workloads.items():
            compare(
                f"Rerank {label}",
                client.rerank,
                lambda texts: predict([(QUERY, text) for text in texts]),
                calls,
                arguments.rounds,
            )


if __name__ == "__main__":
    main()
