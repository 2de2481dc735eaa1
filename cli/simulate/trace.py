"""The load: a Mooncake trace, as `greenroom bench` reads it, in as many copies as a fleet needs."""

import itertools
from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

from greenroom.cli.bench.workloads import Request, Synthetic
from greenroom.cli.simulate.worker import ANSWER_TOKEN
from greenroom.spec.errors import SetupError

_MOST_REQUESTS = 10**7


class Arrival(NamedTuple):
    at: float
    runs: tuple[tuple[int, int], ...]  # its prompt, as a token and how often it is repeated
    prompt_tokens: int
    max_tokens: int
    salt: str = ""

    def token_ids(self) -> list[int]:
        tokens: list[int] = []
        for token, count in self.runs:
            tokens += [token] * count
        return tokens


def arrivals(requests: list[Request], copies: int = 1, duration_s: float | None = None) -> list[Arrival]:
    """Copies share no prefix. They start at even distances along the trace, so that their bursts differ."""
    tokens: dict[str, int] = defaultdict(itertools.count(ANSWER_TOKEN + 1).__next__)
    once = []
    for request in requests:
        assert isinstance(request.prompt, Synthetic)
        runs = tuple((tokens[name], count) for name, count in request.prompt.runs)
        once.append(Arrival(request.arrival, runs, sum(count for _, count in runs), request.max_tokens))
    period = once[-1].at * len(once) / max(1, len(once) - 1)  # with a usual gap before it begins again
    found: list[Arrival] = []
    for copy in range(copies):
        start = period * copy / copies
        for each in once:
            # What a copy skipped comes last. It may not hit the turns that were to follow it.
            is_skipped = each.at < start
            at = each.at - start + period * is_skipped
            if duration_s is None or at < duration_s:
                found.append(each._replace(at=at, salt=f"{copy}/{is_skipped}"))
        if len(found) > _MOST_REQUESTS:
            raise SetupError(f"That is over {_MOST_REQUESTS:,} requests.", "Lower --copies or --duration.")
    return sorted(found, key=attrgetter("at"))
