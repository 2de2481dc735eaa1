"""`greenroom simulate fit`: measures a model on this machine, and writes its costs."""

import argparse
import contextlib
import gc
import platform
import time
from itertools import islice

from msgspec.structs import replace
from tqdm import tqdm

from greenroom.cli.flags import add_loading_arguments, flag_name, worker_options
from greenroom.cli.hub import find_checkpoint
from greenroom.cli.results import show, writing
from greenroom.cli.simulate.costs import Costs, EngineCosts, Shape, as_toml
from greenroom.cli.simulate.front import Limits, measure_overheads
from greenroom.cli.simulate.neighbour import Neighbour
from greenroom.cli.simulate.probe import Probe, Subject
from greenroom.cli.simulate.regression import Timing, fit_steps, held_out_errors
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import allowed_cpus, usable_cores
from greenroom.spec.options import BatchOptions, likely_device

_BATCH_KEYS = ("max_num_seqs", "max_num_batched_tokens", "block_size")
_ROUND_STEPS = 16
_LEAST_ROUNDS = 6
_MOST_ROUNDS = 500
_SERVER_SHARE = 0.05  # of the time, for each of its loads


def run(arguments: argparse.Namespace) -> None:
    subject = _subject(arguments)
    costs, timings, context = _measure_engine(subject, arguments)
    gc.collect()  # the server needs the memory of that engine
    step_s = costs.step.seconds(Shape(1, 1, 1, 1))
    slots = subject.batch.or_step_tokens(costs.engine.step_tokens).num_slots
    limits = Limits(
        subject.checkpoint.config.vocab_size, context, slots, step_s, _SERVER_SHARE * arguments.seconds
    )
    front, gap_s, gap_sequence_s = measure_overheads(_serve_arguments(arguments, subject), limits)
    threads = (subject.worker.threads or 0) * arguments.engines
    if likely_device(subject.worker) != "cpu" or threads < len(allowed_cpus()):  # the front has a core
        front = replace(front, step_s=0.0, token_s=0.0)
    costs = replace(
        costs, front=front, engine=replace(costs.engine, gap_s=gap_s, gap_sequence_s=gap_sequence_s)
    )

    report = [
        f"Timed steps with contexts of up to {context:,} tokens. Errors are on steps left out of the fit."
    ]
    for name, some in timings.items():
        errors = held_out_errors(some)
        report.append(
            f"[{name}] {len(some):,} steps: median error {errors.median:.1%}, "
            f"90th percentile {errors.p90:.1%}, in their sum {errors.total:+.1%}"
        )
    with writing(arguments.output):
        comments = "".join(f"# {line}\n" for line in report)
        arguments.output.write_text(comments + as_toml(costs), encoding="utf-8")
    show("\n".join([costs.description, *report, f"Wrote {arguments.output}, for simulations."]))


def _subject(arguments: argparse.Namespace) -> Subject:
    """With the share of the machine that `serve` would give each engine."""
    worker = replace(worker_options(arguments), memory_share=1 / arguments.engines)
    if likely_device(worker) == "cpu":
        worker = replace(worker, threads=worker.threads or max(1, usable_cores() // arguments.engines))
    checkpoint = find_checkpoint(arguments.model, arguments.revision, arguments.backend)
    if checkpoint.task != "generate":
        raise SetupError(f"{arguments.model} is an encoder.", "Only models that generate text are simulated.")
    batch = BatchOptions(**{key: getattr(arguments, key) for key in _BATCH_KEYS})
    return Subject(checkpoint, worker, batch, arguments.context)


def _measure_engine(
    subject: Subject, arguments: argparse.Namespace
) -> tuple[Costs, dict[str, list[Timing]], int]:
    probe = Probe(subject)
    if probe.context < 2:
        raise SetupError("There is no room for a context to time.", "Raise --max-model-len.")
    with contextlib.ExitStack() as stack:
        others = [
            stack.enter_context(contextlib.closing(Neighbour(subject))) for _ in range(arguments.engines - 1)
        ]
        timings = _time_steps(probe, others, (1 - 4 * _SERVER_SHARE) * arguments.seconds)
    quantization = f", {arguments.quantization}" if arguments.quantization else ""
    costs = Costs(
        description=f"{arguments.model}{quantization}, on {platform.machine()}: {probe.hardware}",
        source="measured",
        engine=EngineCosts(
            probe.info.default_step_tokens, probe.info.steps_in_flight, per_machine=arguments.engines
        ),
        cache=probe.cache,
        step=fit_steps(timings["step"]),
        crowded_step=fit_steps(timings["crowded_step"]) if others else None,
        transfer=probe.transfer(),
    )
    return costs, timings, probe.context


def _time_steps(probe: Probe, others: list[Neighbour], seconds: float) -> dict[str, list[Timing]]:
    """Alone and in company by turns, so that the machine's drift falls on both alike."""
    shapes, alone, crowded = probe.shapes(), list[Timing](), list[Timing]()
    for spans in islice(shapes, _ROUND_STEPS):
        probe.time(spans)  # to warm up
    began = time.monotonic()
    with tqdm(total=round(seconds), unit="s", leave=False, disable=None) as progress:
        for number in range(_MOST_ROUNDS):
            if number >= _LEAST_ROUNDS and time.monotonic() - began > seconds:
                break
            steps = list(islice(shapes, _ROUND_STEPS))
            alone += map(probe.time, steps)
            with contextlib.ExitStack() as stack:
                for other in others:
                    stack.enter_context(other.busy())
                crowded += map(probe.time, steps if others else ())
            progress.update(min(round(seconds), round(time.monotonic() - began)) - progress.n)
    return {"step": alone} | ({"crowded_step": crowded} if others else {})


def _serve_arguments(arguments: argparse.Namespace, subject: Subject) -> list[str]:
    """For a server with one such engine."""
    add_loading_arguments(parser := argparse.ArgumentParser())
    defaults = vars(parser.parse_args([])) | dict.fromkeys(_BATCH_KEYS, 0)
    given = vars(arguments) | {"threads": subject.worker.threads}
    changed = {flag_name(key): given[key] for key in defaults if given[key] != defaults[key]}
    return [
        *(flag if value is True else f"{flag}={value}" for flag, value in changed.items()),
        "--",
        arguments.model,
    ]
