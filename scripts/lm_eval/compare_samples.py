"""Compares two lm-eval runs of the tasks in make_tasks.py sample by sample. Fails if they differ."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

TOLERANCE = 1e-3  # of a log-likelihood. Two float32 engines sum in different orders


def samples(folder: Path, task: str) -> list[dict[str, Any]]:
    """Of the latest run in the folder."""
    paths = sorted(folder.rglob(f"samples_{task}_*.jsonl"), key=lambda path: path.name)
    if not paths:
        sys.exit(f"{folder} has no samples of {task}. Run lm-eval with --log_samples.")
    return sorted(map(json.loads, paths[-1].read_text().splitlines()), key=lambda sample: sample["doc_id"])


def compare_choices(folders: list[Path]) -> bool:
    runs = [samples(folder, "sums_choice") for folder in folders]
    first, second = ([reply for sample in run for reply in sample["filtered_resps"]] for run in runs)
    gap = max(abs(float(one[0]) - float(other[0])) for one, other in zip(first, second, strict=True))
    marks = [[sample["acc"] for sample in run] for run in runs]
    print(f"sums_choice: {sum(marks[0]):g} and {sum(marks[1]):g} right of {len(marks[0])}")
    print(f"  {len(first)} log-likelihoods differ by at most {gap:.1e}")
    return marks[0] == marks[1] and gap < TOLERANCE


def compare_texts(folders: list[Path]) -> bool:
    runs = [samples(folder, "sums_written") for folder in folders]
    same = [one["filtered_resps"] == other["filtered_resps"] for one, other in zip(*runs, strict=True)]
    right = [sum(sample["exact_match"] for sample in run) for run in runs]
    print(f"sums_written: {right[0]:g} and {right[1]:g} right of {len(same)}")
    print(f"  {sum(same)} texts are the same")
    return all(same)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs=2, metavar="FOLDER", help="a run's --output_path")
    folders = parser.parse_args().folders
    agreements = [compare_choices(folders), compare_texts(folders)]
    sys.exit(0 if all(agreements) else "The runs differ.")


if __name__ == "__main__":
    main()
