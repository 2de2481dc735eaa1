"""A plan as text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from greenroom.cli.plan.figures import Kind, Plan


def _size(size: float) -> str:
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if size >= unit:
            return f"{size / unit:,.2f} {name}"
    return f"{size:g} bytes"


def _both_sizes(size: int) -> str:
    return f"{_size(size)} ({size / 2**30:,.2f} GiB)" if size >= 10**9 else _size(size)


def _keeps(kind: "Kind") -> str:
    if not kind.tokens_per_entry:
        return "a state"
    share = "" if kind.tokens_per_entry == 1 else f", {kind.tokens_per_entry} to an entry"
    return f"the last {kind.window:,} tokens{share}" if kind.window else f"all tokens{share}"


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    """Words in two columns, and then numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "".join(f"  {cell:{'<' if at < 2 else '>'}{widths[at]}}" for at, cell in enumerate(row))
        for row in rows
    ]


def describe(plan: "Plan") -> str:
    kv, fit = plan.kv, plan.fit
    rows: list[tuple[str, ...]] = [("Store", "Keeps", "Layers", "A token", "A sequence")]
    for kind in kv.kinds:
        per_token = _size(kind.bytes_per_token) if kind.tokens_per_entry and not kind.window else ""
        rows.append((kind.name, _keeps(kind), str(kind.layers), per_token, _size(kind.bytes_per_sequence)))
    if unused := kv.bytes_per_sequence - sum(kind.bytes_per_sequence for kind in kv.kinds):
        rows.append(("", "unused ends of blocks", "", "", _size(unused)))
    return "\n".join(
        [
            f"Model: {plan.family}, {plan.parameters:,} parameters",
            f"Weights: {_both_sizes(plan.weight_bytes)}, mostly {plan.weight_format}",
            *[f"Room for LoRA adapters: {_both_sizes(plan.adapter_bytes)}"] * bool(plan.adapter_bytes),
            f"KV per token: {_size(kv.bytes_per_token)} of {kv.dtype}, "
            f"in blocks of {kv.block_size:,} tokens and {_size(kv.block_bytes)}",
            f"KV per sequence of {plan.length:,} tokens: {_both_sizes(kv.bytes_per_sequence)}",
            "",
            *_table(rows),
            "",
            f"Sequences that fit on {fit.device}: {fit.sequences:,}",
            *(f"  {line}" for line in fit.explanation),
        ]
    )
