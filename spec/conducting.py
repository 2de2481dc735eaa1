"""The topology's tables for the conductor, which serves the virtual models: those with no weights here."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec

from greenroom.spec.auto import AutoSpec, Duration, Name, Names, Positive, Share, parse_auto
from greenroom.spec.collaborations import AnyCollaboration, BeamSearch, parse_collaboration
from greenroom.spec.errors import SetupError, suggest
from greenroom.spec.toml_files import convert_table, named_tables

AUTO = "auto"
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]{0,127}")


class UpstreamSpec(msgspec.Struct, frozen=True, kw_only=True):
    url: str  # what an OpenAI client takes as its base URL
    model: Name  # as it is named there
    api_key_env: str | None = None
    tenants: Names | None = None  # that may use it, or else all
    timeout_s: Duration = 600.0
    read_timeout_s: Duration = 60.0  # for each sign of life
    max_output_tokens: Positive | None = None  # caps a limit that the client did not insist on
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"


class SemanticCacheSpec(msgspec.Struct, frozen=True, kw_only=True):
    encoder: Name
    models: Names | None = None  # the virtual ones that it stands before, or else all
    threshold: Share = 0.95
    ttl_s: Duration = 3600.0
    size_mb: Annotated[float, msgspec.Meta(ge=0.01, le=1e6)] = 64.0
    max_characters: Positive = 1000  # a longer question must match exactly
    encoder_timeout_s: Duration = 1.0


class Conducting(msgspec.Struct, frozen=True, kw_only=True):
    auto: AutoSpec | None = None
    upstreams: dict[str, UpstreamSpec] = {}
    collaborations: dict[str, AnyCollaboration] = {}
    semantic_cache: SemanticCacheSpec | None = None

    @property
    def names(self) -> list[str]:
        """Of the virtual models."""
        return [*([AUTO] if self.auto else []), *self.collaborations, *self.upstreams]


CONDUCTOR_TABLES = Conducting.__struct_fields__


def parse_conducting(raw: dict[str, Any]) -> Conducting:
    """From a whole topology file."""
    upstreams, collaborations = (
        named_tables(raw, section) if section in raw else {} for section in ("upstreams", "collaborations")
    )
    cache = raw.get("semantic_cache")
    spec = Conducting(
        auto=parse_auto(raw["auto"]) if "auto" in raw else None,
        upstreams={name: _upstream(name, table) for name, table in upstreams.items()},
        collaborations={name: parse_collaboration(name, table) for name, table in collaborations.items()},
        semantic_cache=None if cache is None else convert_table(cache, SemanticCacheSpec, "[semantic_cache]"),
    )
    if twice := next((name for name in spec.names if spec.names.count(name) > 1), None):
        raise SetupError(f"two virtual models are both named {twice!r}.", "Rename one.")
    if spec.semantic_cache:
        _check_cached(spec.semantic_cache.models or (), spec.names)
    return spec


def _check_cached(cached: Collection[str], virtual: list[str]) -> None:
    cure = 'To cache a served model, write [auto] with that `default`, and ask for "auto".'
    if not virtual:
        raise SetupError(
            "[semantic_cache] does nothing without [auto], a collaboration or an upstream.", cure
        )
    for name in cached:
        if name not in virtual:
            raise SetupError(
                f"`models` in [semantic_cache] has {name!r}, which is not a virtual model.",
                f"{suggest(name, virtual)} {cure}",
            )


def _upstream(name: str, table: dict[str, Any]) -> UpstreamSpec:
    """An error shows neither the URL nor the variable's name, since a key may have been put there."""
    where = f"[upstreams.{name}]"
    upstream = convert_table(table, UpstreamSpec, where)
    try:
        url = urlsplit(upstream.url)
        is_plain = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or re.search(r"[^!-~]|[@?#\\]", upstream.url):
        raise SetupError(
            f"`url` in {where} is not an http or https address without a password or query.",
            "Write it as https://HOST/v1, and name the key's variable in `api_key_env`.",
        )
    if upstream.api_key_env is not None and not _VARIABLE.fullmatch(upstream.api_key_env):
        raise SetupError(
            f"`api_key_env` in {where} is not the name of an environment variable.",
            "Give a name in capitals, such as OPENAI_API_KEY. The key itself does not go in the file.",
        )
    return upstream


def upstream_key(name: str, upstream: UpstreamSpec) -> str | None:
    if upstream.api_key_env is None:
        return None
    if not re.fullmatch(r"[!-~]+", key := os.environ.get(upstream.api_key_env, "").strip()):
        raise SetupError(
            f"The variable that `api_key_env` in [upstreams.{name}] names is not set, or holds no key.",
            "Set it where the conductor runs.",
        )
    return key


def check_models(spec: Conducting, tasks: Mapping[str, str | None], may_have_more: bool = False) -> None:
    """`tasks` has each served name, with None where no checkpoint has been read yet."""
    if both := next((name for name in spec.names if name in tasks), None):
        raise SetupError(f"A served model and a virtual one are both named {both!r}.", "Rename one.")
    for where, name, task, virtual in _uses(spec):
        able = [*(each for each in tasks if tasks[each] in (task, None)), *virtual]
        is_known = name in tasks or name in spec.names
        if name in able or (may_have_more and not is_known):
            continue
        problem = "which cannot serve there" if is_known else "which is no model's name in the API"
        cure = suggest(name, able) if able else f"Serve a model that can {task}."
        raise SetupError(f"{where} of the topology names {name!r}, {problem}.", cure)


def _uses(spec: Conducting) -> Iterator[tuple[str, str, str, Collection[str]]]:
    """Each place that names a model, with its task and the virtual models that may stand there."""
    if auto := spec.auto:
        virtual = [*spec.collaborations, *spec.upstreams]
        yield "`default` in [auto]", auto.default, "generate", virtual
        for name, decision in auto.decisions.items():
            yield f"`model` in [auto.decisions.{name}]", decision.model, "generate", virtual
        if auto.encoder:
            yield "`encoder` in [auto]", auto.encoder, "embed", ()
    for name, each in spec.collaborations.items():
        for member in each.members:
            upstreams = () if isinstance(each, BeamSearch) else spec.upstreams  # it works on token ids
            yield f"[collaborations.{name}]", member, "generate", upstreams
    if spec.semantic_cache:
        yield "`encoder` in [semantic_cache]", spec.semantic_cache.encoder, "embed", ()
