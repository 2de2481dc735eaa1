"""Writes two small lm-eval tasks of sums, which need no download: `sums_choice` and `sums_written`."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

NUM_QUESTIONS = 60
_EXAMPLES = "2 + 5 = 7\n14 + 9 = 23\n"
# JSON is YAML, so lm-eval reads these as they are.
_TASKS: dict[str, dict[str, Any]] = {
    "sums_choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
    "sums_written": {
        "output_type": "generate_until",
        "doc_to_target": " {{answer}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def question(rng: random.Random) -> dict[str, Any]:
    """Hard enough that a small model gets only some right, so that a fault would move the score."""
    left, right = rng.randrange(10, 100), rng.randrange(10, 100)
    answer = left + right
    choices = [answer, *rng.sample([answer + miss for miss in (-3, -2, -1, 1, 2, 10)], 3)]
    rng.shuffle(choices)
    return {
        "text": f"{_EXAMPLES}{left} + {right} =",
        "answer": answer,
        "choices": list(map(str, choices)),
        "label": choices.index(answer),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="to give to lm-eval's --include_path")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    data = folder / "sums.jsonl"
    data.write_text("".join(json.dumps(question(rng)) + "\n" for _ in range(NUM_QUESTIONS)))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    for name, task in _TASKS.items():
        definition = {"task": name, "test_split": "test", "doc_to_text": "text"} | source | task
        (folder / f"{name}.yaml").write_text(json.dumps(definition, indent=2) + "\n")


if __name__ == "__main__":
    main()
