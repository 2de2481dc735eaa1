"""A picture of a run: every request on a time line, and how the latencies are distributed."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from greenroom.cli.bench.report import LATENCIES, Outcome


def save_plot(path: Path, title: str, outcomes: list[Outcome], limits_ms: dict[str, float]) -> None:
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.add_gridspec(2, len(LATENCIES), height_ratios=(3, 2))
    _time_line(figure.add_subplot(grid[0, :]), outcomes)
    latencies = [outcome.latencies() for outcome in outcomes if outcome.error is None]
    for column, (name, label) in enumerate(LATENCIES.items()):
        axes = figure.add_subplot(grid[1, column])
        if values := [value for each in latencies for value in each[name]]:
            axes.ecdf(values)
        if name in limits_ms:
            axes.axvline(limits_ms[name], color="tab:red", linestyle="--", label="limit")
            axes.legend(loc="lower right")
        axes.set(xlabel=f"{label} (ms)", ylabel="" if column else "Share at or below", ylim=(0, 1.02))
        axes.set_xlim(left=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def _time_line(axes: Axes, outcomes: list[Outcome]) -> None:
    done = [(row, each) for row, each in enumerate(outcomes, 1) if each.error is None]
    failed = [(row, each) for row, each in enumerate(outcomes, 1) if each.error]
    thickness = min(6.0, max(0.3, 180 / len(outcomes)))
    for label, color, spans in (
        ("Before the first token", "tab:orange", [(row, each.sent, each.arrivals[0]) for row, each in done]),
        ("Generating", "tab:blue", [(row, each.arrivals[0], each.ended) for row, each in done]),
        ("Failed", "tab:red", [(row, each.sent, each.ended) for row, each in failed]),
    ):
        if spans:
            rows, starts, ends = zip(*spans, strict=True)
            axes.hlines(rows, starts, ends, color=color, linewidth=thickness, label=label)
    # A refusal is too quick to show as a line.
    axes.plot([each.ended for _, each in failed], [row for row, _ in failed], "x", color="tab:red")
    axes.set(xlabel="Time (s)", ylabel="Request")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="upper left", bbox_to_anchor=(0, 1.1), ncols=3, frameon=False)
