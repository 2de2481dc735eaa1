"""The topology's [auto] table: signals, and the decisions that they feed. See docs/routing.md."""

from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from greenroom.spec.conditions import OPERATORS, Condition, parse_condition, signals_in
from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.languages import LANGUAGES
from greenroom.spec.toml_files import convert_table, named_tables

Name = Annotated[str, Meta(min_length=1)]
Names = Annotated[tuple[Name, ...], Meta(min_length=1, max_length=1024)]
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Duration = Annotated[float, Meta(gt=0, le=1e8)]
Share = Annotated[float, Meta(ge=0, le=1)]
Worth = Annotated[float, Meta(ge=0, le=1e12)]


class Signal(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    pass


class Keywords(Signal, frozen=True, tag="keywords"):
    keywords: Names
    min_matches: Positive = 1
    case_sensitive: bool = False


class Length(Signal, frozen=True, tag="length"):
    min_characters: Positive | None = None
    max_characters: Positive | None = None


class Language(Signal, frozen=True, tag="language"):
    languages: Names


class Tools(Signal, frozen=True, tag="tools"):
    names: Names | None = None  # or any tool


class Tenants(Signal, frozen=True, tag="tenant"):
    tenants: Names


class Similarity(Signal, frozen=True, tag="similarity"):
    examples: Names
    threshold: Annotated[float, Meta(ge=-1, le=1)] = 0.5
    neighbours: Positive = 1  # the value is the mean over this many of the nearest examples
    beats: tuple[str, ...] = ()  # other similarities, whose values it must also exceed


AnySignal = Keywords | Length | Language | Tools | Tenants | Similarity


class Decision(msgspec.Struct, frozen=True, kw_only=True):
    when: Condition
    model: Name
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    gain: Worth = 2000.0  # in warm tokens that a session would give up for it


class AutoSpec(msgspec.Struct, frozen=True, kw_only=True):
    default: Name
    signals: dict[str, AnySignal] = {}
    decisions: dict[str, Decision] = {}  # by falling priority, then in the file's order
    encoder: Name | None = None
    embedded_tokens: Annotated[int, Meta(ge=4, lt=2**31)] = 32
    encoder_timeout_s: Duration = 1.0
    default_gain: Worth = 0.0
    token_prices: dict[str, Worth] = {}  # of computing a prompt's token again, by model. Otherwise 1
    session_idle_s: Duration = 300.0

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys([self.default, *(decision.model for decision in self.decisions.values())]))

    @property
    def similarities(self) -> dict[str, Similarity]:
        return {name: signal for name, signal in self.signals.items() if isinstance(signal, Similarity)}


def convert_tagged(table: dict[str, Any], union: Any, where: str) -> Any:
    """The one of the union's structs that the table's tag names."""
    kinds = {kind.__struct_config__.tag: kind for kind in get_args(union)}
    key = get_args(union)[0].__struct_config__.tag_field
    if not isinstance(tag := table.get(key), str) or tag not in kinds:
        problem = f"has no `{key}`" if tag is None else f"has the unknown `{key}` {tag!r}"
        raise SetupError(f"{where} {problem}.", suggest(str(tag or ""), kinds))
    return convert_table({name: value for name, value in table.items() if name != key}, kinds[tag], where)


def parse_auto(table: Any) -> AutoSpec:
    if not isinstance(table, dict):
        raise SetupError("`auto` must be a table.", "Write [auto], with a `default` model.")
    nested = {
        key: named_tables({f"auto.{key}": table[key]}, f"auto.{key}") if key in table else {}
        for key in ("signals", "decisions")
    }
    signals = {
        name: convert_tagged(each, AnySignal, f"[auto.signals.{name}]")
        for name, each in nested["signals"].items()
    }
    decisions = {name: _decision(name, each, signals) for name, each in nested["decisions"].items()}
    auto = replace(
        convert_table(table | {"signals": {}, "decisions": {}}, AutoSpec, "[auto]"),
        signals=signals,
        decisions=dict(sorted(decisions.items(), key=lambda item: -item[1].priority)),
    )
    _check(auto, table)
    return auto


def _decision(name: str, table: dict[str, Any], signals: dict[str, AnySignal]) -> Decision:
    where = f"[auto.decisions.{name}]"
    if not isinstance(text := table.get("when"), str):
        raise SetupError(f"{where} needs `when`, as a string.", 'Write, say, when = "maths and not long".')
    try:
        condition = parse_condition(text)
    except ValueError as error:
        raise SetupError(f"`when` in {where}: {error}.", "Correct that key.") from None
    for signal in signals_in(condition):
        if signal not in signals:
            cure = suggest(signal, signals) if signals else "Write an [auto.signals.NAME] table."
            raise SetupError(f"`when` in {where} has the undeclared signal {signal!r}.", cure)
    return replace(convert_table(table, Decision, where), when=condition)


def _check(auto: AutoSpec, given: dict[str, Any]) -> None:
    used = {name for decision in auto.decisions.values() for name in signals_in(decision.when)}
    used |= {rival for signal in auto.similarities.values() for rival in signal.beats}
    for name, signal in auto.signals.items():
        if name in OPERATORS:
            raise SetupError(f"{name!r} cannot be a name under [auto.signals].", "Choose another.")
        if problem := _fault(name, signal, auto):
            raise SetupError(f"[auto.signals.{name}]: {problem}.", "Correct that table.")
        if name not in used:
            raise SetupError(f"no decision uses [auto.signals.{name}].", "Name it in a `when`, or remove it.")
    if auto.similarities and not auto.encoder:
        raise SetupError("[auto] has a similarity signal and no `encoder`.", "Name a served embedding model.")
    for key in ("encoder", "embedded_tokens", "encoder_timeout_s"):
        if key in given and not auto.similarities:
            raise SetupError(f"`{key}` in [auto] does nothing without a similarity signal.", "Remove it.")
    for model in auto.token_prices:
        if model not in auto.targets:
            raise SetupError(
                f"`token_prices` in [auto] has {model!r}, which nothing picks.", suggest(model, auto.targets)
            )


def _fault(name: str, signal: AnySignal, auto: AutoSpec) -> str | None:
    match signal:
        case Keywords() if not all(map(str.strip, signal.keywords)):
            return "one of its `keywords` is blank"
        case Keywords() if signal.min_matches > len(set(signal.keywords)):
            return "`min_matches` is more than it has `keywords`"
        case Length(min_characters=None, max_characters=None):
            return "it has neither `min_characters` nor `max_characters`"
        case Length(min_characters=int(least), max_characters=int(most)) if least > most:
            return "`min_characters` is more than `max_characters`"
        case Language() if unknown := set(signal.languages) - set(LANGUAGES):
            return f"`languages` has {min(unknown)!r}, which is none of {', '.join(LANGUAGES)}"
        case Similarity() if signal.neighbours > len(signal.examples):
            return "`neighbours` is more than it has `examples`"
        case Similarity() if unknown := set(signal.beats) - (auto.similarities.keys() - {name}):
            return f"`beats` has {min(unknown)!r}, which is not another similarity signal"
    return None
