"""Acceptance by position. Verdicts are only counted as they come, and are unfolded when metrics are read."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from greenroom.spec.options import MOST_DRAFT_TOKENS
from greenroom.transport.messages import Verdict

_BY_GUESSER = ["model_name", "guesser", "position"]


class VerdictCounts(Collector):
    def __init__(self) -> None:
        self._counts: dict[str, Counter[Verdict]] = defaultdict(Counter)  # by model

    def add(self, model: str, verdicts: list[Verdict]) -> None:
        self._counts[model].update(verdicts)

    def collect(self) -> Iterator[CounterMetricFamily]:
        drafts: Counter[tuple[str, ...]] = Counter()
        totals, verified, accepted = drafts.copy(), drafts.copy(), drafts.copy()
        for model, counts in self._counts.items():
            for verdict, count in counts.items():
                drafts[model,] += count
                for position in range(min(verdict.verified, MOST_DRAFT_TOKENS)):  # a grammar may force more
                    right = count * (position < verdict.accepted)
                    totals[model, str(position)] += right
                    verified[model, verdict.guesser, str(position)] += count
                    accepted[model, verdict.guesser, str(position)] += right
        for name, meaning, labels, values in (
            ("vllm:spec_decode_num_drafts", "Drafts that were verified.", ["model_name"], drafts),
            (
                "vllm:spec_decode_num_accepted_tokens_per_pos",
                "Right guesses, by their place in a draft.",
                ["model_name", "position"],
                totals,
            ),
            ("greenroom:guesses_verified", "Guesses that a step verified.", _BY_GUESSER, verified),
            (
                "greenroom:guesses_accepted",
                "Those that were right, as were all before.",
                _BY_GUESSER,
                accepted,
            ),
        ):
            family = CounterMetricFamily(name, meaning, labels=labels)
            for key, value in values.items():
                family.add_metric(key, value)
            yield family
