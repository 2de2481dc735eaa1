"""A simulation's figures as text."""

from collections.abc import Mapping
from typing import Any

from greenroom.cli.simulate.simulation import Scenario
from greenroom.spec.topology import Role

_SIZES = ("serving", "starting", "draining")
_SOURCES = {"measured": "measured", "estimate": "an estimate, not a measurement"}


def heading(scenario: Scenario) -> str:
    costs, load, targets = scenario.costs, scenario.load, scenario.targets
    return "\n".join(
        [
            "SIMULATION. No model ran. Speculation, KV tiers and the front's own limits are left out.",
            f"Costs     {costs.description or 'unnamed'} ({_SOURCES[costs.source]})",
            f"Load      {len(load):,} requests within {load[-1].at:,.1f} s",
            f"Targets   TTFT {targets.ttft_s:g} s and ITL {targets.itl_s:g} s, at p{targets.percentile:g}",
        ]
    )


def pools(counts: Mapping[Role, float]) -> str:
    return ", ".join(f"{count:,g} {role}" for role, count in counts.items())


def verdict(summary: dict[str, Any]) -> str:
    return f"misses {' and '.join(summary['missed'])}" if summary["missed"] else "holds both targets"


def render(summary: dict[str, Any]) -> str:
    engines = (
        f"{each['count']:,g} {role}, {each['busy']:.0%} busy" for role, each in summary["engines"].items()
    )
    lines = [
        f"Engines   {'; '.join(engines)}",
        f"Requests  {summary['completed']:,} completed and {summary['failed']:,} failed in "
        f"{summary['duration_s']:,.1f} simulated s, {summary['requests_per_s']:,.2f} a second; "
        f"{summary['disaggregated']:,} handed over, {summary['preemptions']:,} preemptions",
        f"Prompt    {summary['prompt_tokens']:,} tokens: {summary['cached_tokens']:,} cached, "
        f"{summary['computed_tokens']:,} computed, {summary['transferred_tokens']:,} moved between engines",
        f"Output    {summary['output_tokens']:,} tokens, {summary['output_tokens_per_s']:,.1f} a second",
    ]
    if rows := {name: row for name, row in summary["latency_ms"].items() if row}:
        lines += ["", f"{'ms':<10}" + "".join(f"{column:>11}" for column in (*rows["ttft"], "in target"))]
        for name, row in rows.items():
            cells = "".join(f"{value:>11,.1f}" for value in row.values())
            lines.append(f"{name.upper():<10}{cells}{summary['within_target'][name]:>11.1%}")
    if summary["timeline"]:
        lines += ["", *_timeline(summary["timeline"])]
    return "\n".join([*lines, "", f"In simulation, this fleet {verdict(summary)}."])


def _timeline(rows: list[dict[str, Any]]) -> list[str]:
    """Each pool's first and last review, and those at which it had changed."""
    lines = [
        "The planner's reviews, with the 90th percentiles that it saw. The counts above are means.",
        f"{'s':>7}  {'pool':<8}" + "".join(f"{name:>9}" for name in (*_SIZES, "TTFT ms", "ITL ms")),
    ]
    before: dict[str, dict[str, Any]] = {}
    for row in rows:
        old, before[row["role"]] = before.get(row["role"], {}), row
        if row["at_s"] == rows[-1]["at_s"] or any(row[name] != old.get(name) for name in _SIZES):
            cells = [row[name] for name in _SIZES]
            cells += ["" if row[name] is None else f"{1000 * row[name]:,.0f}" for name in ("ttft_s", "itl_s")]
            has_decided = any(row[name] != old.get(name, 0) for name in ("added", "removed"))
            line = f"{row['at_s']:>7,g}  {row['role']:<8}" + "".join(f"{cell:>9}" for cell in cells)
            lines.append(f"{line}  {row['last_change'] if has_decided else ''}".rstrip())
    return lines
