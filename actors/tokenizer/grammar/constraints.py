"""Each kind of constraint as a grammar of its own. llguidance is imported only when one needs it."""

import json
import re
from typing import Any

import msgspec

from greenroom.actors.tokenizer.grammar.schema import enforceable
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Constraint

# The converter's time grows with the product of these, and prompts wait for it.
MAX_GBNF_CHARACTERS = 1 << 16
MAX_GBNF_RULES = 500

_GBNF_ROOT = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
# What needs a check in Lark, after the strings, patterns, comments and tokens in which it would be mere text.
_LARK_PART = re.compile(
    r"""  "(?:\\.|[^"\\])*+"?  |  (?:\#|//)[^\n]*  |  /(?:\\.|[^/\\])*+/?  |  <[^<>\s]+>
        |  \b(?P<option>temperature|max_tokens|stop)[ \t]*=  |  (?P<json>%json)\s*  """,
    re.VERBOSE | re.DOTALL,
)


def quoted(text: str) -> str:
    """Lark's strings are JSON's."""
    return json.dumps(text)


def json_rule(schema: dict[str, Any], field: str) -> str:
    return f"%json {json.dumps(enforceable(schema, field))}"


def constraint_grammar(constraint: Constraint) -> str:
    source, field = constraint.source, constraint.field
    match constraint.kind:
        case "json":
            return f"start: {json_rule(json.loads(source), field)}"
        case "regex":
            return f"start: {_regex(source, field)}"
        case "choice":
            if not (choices := json.loads(source)):
                raise RequestError(f"`{field}` has nothing to choose from.", field)
            return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, choices))}"
        case "grammar":
            return _from_gbnf(source, field) if _GBNF_ROOT.search(source) else _checked_lark(source, field)


def _regex(pattern: str, field: str) -> str:
    from llguidance import regex_to_lark

    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # regex_to_lark would drop it
        raise RequestError(f"`{field}` has a pattern that ends in a lone backslash.", field)
    return f"/{regex_to_lark(pattern, use_ascii='d')}/" if pattern else quoted("")


def _checked_lark(source: str, field: str) -> str:
    if source.lstrip()[:1] in ("", "{"):  # llguidance would take JSON for a list of grammars
        raise RequestError(f"`{field}` has a grammar that is neither Lark nor GBNF.", field)
    pieces, position = [], 0
    while found := _LARK_PART.search(source, position):
        if option := found["option"]:  # the sampler would not see it, and tokens sent cannot be taken back
            raise RequestError(f"`{field}` has the rule option `{option}`, which is not supported.", field)
        text, end = _inline_schema(source, found.end(), field) if found["json"] else (found[0], found.end())
        pieces += [source[position : found.start()], text]
        position = end
    return "".join(pieces) + source[position:]


def _inline_schema(source: str, start: int, field: str) -> tuple[str, int]:
    """The rule for the schema that follows a `%json`, and where that schema ends."""
    try:
        end = json.JSONDecoder().raw_decode(source, start)[1]
        # msgspec is the stricter: it refuses half a surrogate pair, which no message could carry.
        return json_rule(msgspec.json.decode(source[start:end], type=dict[str, Any]), field), end
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"`{field}` has a `%json` with no usable schema: {error!s:.200}", field) from None


def _from_gbnf(source: str, field: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if len(source) > MAX_GBNF_CHARACTERS or source.count("::=") > MAX_GBNF_RULES:
        limits = f"{MAX_GBNF_CHARACTERS} characters or {MAX_GBNF_RULES} rules"
        raise RequestError(f"`{field}` has GBNF of more than {limits}. Lark may be longer.", field)
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # the converter raises nothing narrower
        raise RequestError(f"`{field}` has a mistake in its GBNF: {error!s:.300}", field) from None
