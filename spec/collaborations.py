"""The topology's [collaborations.NAME] tables, one struct for each mode. See docs/collaboration.md."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from greenroom.spec.auto import Duration, Name, Names, Positive, Share, convert_tagged
from greenroom.spec.errors import SetupError
from greenroom.spec.toml_files import check_keys

Few = Annotated[int, Meta(ge=1, le=32)]
Temperature = Annotated[float, Meta(ge=0, le=100)]


class Collaboration(msgspec.Struct, frozen=True, kw_only=True, tag_field="mode"):
    """The limits of one request, in any mode."""

    max_calls: Annotated[int, Meta(ge=1, le=1024)] = 32
    max_tokens: Positive = 16384  # that all its calls generate
    timeout_s: Duration = 600.0

    @property
    def members(self) -> tuple[str, ...]:
        """The models that it may call."""
        raise NotImplementedError

    @property
    def least_calls(self) -> int:
        """That its limits must allow."""
        raise NotImplementedError

    def fault(self) -> str | None:
        return None


class Lineup(Collaboration, frozen=True, kw_only=True):
    """A mode that gives each of its models the request as it is."""

    models: Annotated[tuple[Name, ...], Meta(min_length=2, max_length=128)]

    @property
    def members(self) -> tuple[str, ...]:
        return self.models

    @property
    def least_calls(self) -> int:
        return len(self.models)


class Cascade(Lineup, frozen=True, kw_only=True, tag="cascade"):
    threshold: Share = 0.8
    confidence: Literal["logprob", "margin", "blend"] = "logprob"
    call_timeout_s: Duration | None = None  # for each but the last


class Ratings(Lineup, frozen=True, kw_only=True, tag="ratings"):
    max_concurrent: Few = 4

    def fault(self) -> str | None:
        return "`models` has one twice" if len(set(self.models)) < len(self.models) else None


class Drafting(Collaboration, frozen=True, kw_only=True):
    """A mode whose last call reads what earlier ones wrote."""

    max_concurrent: Few = 4
    draft_tokens: Positive = 512  # for each call but the last
    call_timeout_s: Duration | None = None  # the same


class Remom(Drafting, frozen=True, kw_only=True, tag="remom"):
    models: Names  # which take a round's calls in turn
    breadth_schedule: Annotated[tuple[Few, ...], Meta(min_length=1)] = (3, 2)
    synthesizer: Name | None = None  # or the first of the models
    quorum: Few = 1
    temperature: Temperature = 1.0  # of the drafts, which must differ to be of use

    @property
    def members(self) -> tuple[str, ...]:
        return (self.synthesizer or self.models[0], *self.models)

    @property
    def least_calls(self) -> int:
        return sum(self.breadth_schedule) + 1

    def fault(self) -> str | None:
        if len(self.models) > sum(self.breadth_schedule):
            return "`breadth_schedule` has fewer calls than there are `models`"
        return "`quorum` is more than a round has calls" if self.quorum > min(self.breadth_schedule) else None


class Fusion(Drafting, frozen=True, kw_only=True, tag="fusion"):
    models: Annotated[tuple[Name, ...], Meta(min_length=2)]  # the panel
    judge: Name
    synthesizer: Name | None = None  # or the judge
    quorum: Few = 1

    @property
    def members(self) -> tuple[str, ...]:
        return (self.synthesizer or self.judge, self.judge, *self.models)

    @property
    def least_calls(self) -> int:
        return len(self.models) + 2

    def fault(self) -> str | None:
        return "`quorum` is more than there are `models`" if self.quorum > len(self.models) else None


class Role(msgspec.Struct, frozen=True, kw_only=True):
    name: Name
    model: Name
    task: Name
    needs: tuple[str, ...] | None = None  # the earlier roles whose work it reads, or else all of them


class Workflow(Drafting, frozen=True, kw_only=True, tag="workflow"):
    max_concurrent: Few = 2
    roles: tuple[Role, ...] = ()  # the last gives the answer
    planner: Name | None = None  # in their place, it writes the steps, and then the answer
    models: tuple[Name, ...] = ()  # to which it may give steps
    max_steps: Few | None = None

    @property
    def most_steps(self) -> int:
        return self.max_steps or 3

    @property
    def members(self) -> tuple[str, ...]:
        return (self.planner, *self.models) if self.planner else tuple(r.model for r in self.roles[::-1])

    @property
    def least_calls(self) -> int:
        return len(self.roles) or self.most_steps + 2

    def fault(self) -> str | None:
        if bool(self.roles) == bool(self.planner):
            return "it needs either `roles` or a `planner`"
        if self.planner:
            return None if self.models else "its `planner` needs `models` to give steps to"
        if self.models or self.max_steps:
            return "`models` and `max_steps` do nothing without a `planner`"
        earlier: list[str] = []
        read: set[str] = set()
        for role in self.roles:
            if role.name in earlier:
                return f"two `roles` are named {role.name!r}"
            if unknown := set(role.needs or ()) - set(earlier):
                return f"the role {role.name!r} `needs` {min(unknown)!r}, which is no earlier role"
            read.update(earlier if role.needs is None else role.needs)
            earlier.append(role.name)
        unread = set(earlier[:-1]) - read
        return f"no later role `needs` the role {min(unread)!r}" if unread else None


class BeamSearch(Collaboration, frozen=True, kw_only=True, tag="beam_search"):
    """A step is one call, so `max_calls` bounds the depth."""

    model: Name
    width: Few = 2
    samples: Few = 4  # of each beam's next step
    step_tokens: Positive = 64
    step_separator: Annotated[str, Meta(min_length=1, max_length=1024)] = "\n\n"
    temperature: Temperature = 0.8  # unless the request has one

    @property
    def members(self) -> tuple[str, ...]:
        return (self.model,)

    @property
    def least_calls(self) -> int:
        return 1

    def fault(self) -> str | None:
        return "`max_tokens` is less than `samples`" if self.max_tokens < self.samples else None


AnyCollaboration = Cascade | Ratings | Remom | Fusion | Workflow | BeamSearch


def parse_collaboration(name: str, table: dict[str, Any]) -> AnyCollaboration:
    where = f"[collaborations.{name}]"
    for role in roles if isinstance(roles := table.get("roles"), list) else ():
        if isinstance(role, dict):
            check_keys(role, Role.__struct_fields__, f"the `roles` of {where}")
    spec: AnyCollaboration = convert_tagged(table, AnyCollaboration, where)
    if problem := spec.fault():
        raise SetupError(f"{where}: {problem}.", "Correct that table.")
    for key, least in (("max_calls", spec.least_calls), ("max_tokens", 2 * spec.least_calls)):
        if getattr(spec, key) < least:
            raise SetupError(
                f"{where} may make {spec.least_calls} calls, for which `{key}` leaves no room.",
                f"Raise it to at least {least}.",
            )
    return spec
