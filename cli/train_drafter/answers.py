"""The first stage: the model answers each prompt that has no answer yet, and its states are kept."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from greenroom.cli.results import show
from greenroom.cli.train_drafter.engine import BATCH, generate
from greenroom.spec.checkpoint import Checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import WorkerOptions
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.messages import Submit
from greenroom.workers.training.examples import Example
from greenroom.workers.training.meter import Meter
from greenroom.workers.training.recorder import Recorder
from greenroom.workers.training.states import StateFiles
from greenroom.workers.training.work_folder import WorkFolder


@dataclass(frozen=True)
class Answering:
    temperature: float
    max_tokens: int
    max_length: int  # with the prompt
    stop_ids: tuple[int, ...]


def answer(
    folder: WorkFolder,
    states: StateFiles,
    checkpoint: Checkpoint,
    options: WorkerOptions,
    prompts: list[list[int]],
    how: Answering,
) -> list[Example]:
    """An answer depends on its prompt alone, so lines may be added, removed or moved between runs."""
    path, asked = folder.path / "answers.jsonl", _by_key(prompts)
    settings = {
        "--temperature": how.temperature,
        "--max-tokens": how.max_tokens,
        "--max-model-len": how.max_length,
    }
    folder.agree(path, settings)
    known = {key: example for key, example in _read(path).items() if example in states}
    missing = [key for key in asked if key not in known]
    if known:
        unused = len(known.keys() - asked.keys())
        note = f", and {unused:,} to other prompts are left out" if unused else ""
        show(f"Answers: {len(asked) - len(missing):,} of {len(asked):,} are there from an earlier run{note}")
    if missing:
        submits = [_submit(index, key, asked[key], how) for index, key in enumerate(missing)]
        states.check_space(sum(len(each.token_ids) + each.max_tokens // 2 for each in submits))
        recorder = Recorder(checkpoint, options, BATCH, states.shape)
        meter = Meter(folder, "answers", "answer", len(asked), len(asked) - len(missing))
        with meter, path.open("ab") as log:
            for index, tokens in generate(recorder.run, recorder.cache, recorder.batch, submits):
                key = missing[index]
                known[key] = Example(key, asked[key], tokens)
                states.write(known[key], recorder.take(submits[index].sampling))
                log.write(msgspec.json.encode(known[key]) + b"\n")
                log.flush()
                meter.add(len(tokens))
    return [known[key] for key in asked]


def _by_key(prompts: list[list[int]]) -> dict[str, list[int]]:
    seen, keyed = Counter[str](), {}
    for prompt in prompts:
        digest = hashlib.sha256(msgspec.json.encode(prompt)).hexdigest()[:16]
        keyed[f"{digest}-{seen[digest]}"] = prompt
        seen[digest] += 1
    return keyed


def _submit(index: int, key: str, prompt: list[int], how: Answering) -> Submit:
    digest, repeat = key.split("-")
    sampling = SamplingParams(
        seed=int(digest[:15], 16),
        choice=int(repeat),
        temperature=how.temperature,
        stop_token_ids=how.stop_ids,
    )
    return Submit(index, prompt, sampling, min(how.max_tokens, how.max_length - len(prompt)))


def _read(path: Path) -> dict[str, Example]:
    """Cuts off a last line that a kill left unfinished."""
    with path.open("a+b") as log:
        log.seek(0)
        whole = log.read(log.truncate(path.read_bytes().rfind(b"\n") + 1))
    try:
        return {example.key: example for example in msgspec.json.Decoder(Example).decode_lines(whole)}
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is damaged: {error}.", "Delete it, and the model answers again.") from None
