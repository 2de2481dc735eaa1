"""The bodies and query parameters of these routes: vLLM's, and SGLang's for an update from a folder."""

from typing import Annotated, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta

from greenroom.gateway.bodies import Body, Count, Strict, parse_body
from greenroom.gateway.route import Call
from greenroom.spec.errors import RequestError
from greenroom.spec.names import NAME_PATTERN
from greenroom.transport.messages import PauseMode

Name = Annotated[str, Meta(pattern=NAME_PATTERN)]
Folder = Annotated[str, Meta(pattern=r"\A[^\x00]{1,4096}\Z")]


class Query(Strict, kw_only=True):
    model: str | None = None


class PauseQuery(Query, kw_only=True):
    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False  # the older way to say mode=wait
    clear_cache: bool = True


class SleepQuery(Query, kw_only=True):
    level: Literal[1, 2] = 1
    mode: PauseMode = "abort"


class WakeQuery(Query, kw_only=True):
    tags: list[Literal["weights", "kv_cache"]] = []


class ResetQuery(Query, kw_only=True):
    reset_running_requests: bool = False
    reset_external: bool = False


class SizeQuery(Query, kw_only=True):
    include_dp: bool = True  # one rank receives for all engines, so the size is the same either way


class FolderBody(Body, kw_only=True):
    harmless: ClassVar = {"flush_cache", "torch_empty_cache"}  # new engines begin with neither
    idle: ClassVar = {
        "load_format": ("auto", "safetensors"),
        "abort_all_requests": (False,),
        "is_async": (False,),
        "keep_pause": (False,),
    }

    model_path: Folder
    weight_version: Name | None = None


class InitInfo(Strict, kw_only=True):
    master_address: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9.:_-]{1,253}\Z")]
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1, le=65535)] = 1
    world_size: Annotated[int, Meta(ge=2, le=65536)] = 2
    backend: Literal["gloo", "nccl"] = "gloo"
    timeout_s: Annotated[float, Meta(ge=0.1, le=3600)] = 120.0
    packed: bool = False


class InitBody(Body, kw_only=True):
    init_info: InitInfo


class UpdateInfo(Strict, kw_only=True):
    names: Annotated[list[str], Meta(min_length=1)]
    dtype_names: list[str]
    shapes: list[tuple[Count, ...]]
    src: Count = 0
    packed: bool = False


class UpdateBody(Body, kw_only=True):
    update_info: UpdateInfo


class StartBody(Body, kw_only=True):
    idle: ClassVar = {"is_checkpoint_format": (True,)}


class FinishBody(Body, kw_only=True):
    weight_version: Name | None = None


class VersionBody(Body, kw_only=True):
    new_version: Name


class LoadAdapterBody(Body, kw_only=True):
    lora_name: Name
    lora_path: Folder
    load_inplace: bool = False


class UnloadAdapterBody(Body, kw_only=True):
    lora_name: Name


AnyQuery = TypeVar("AnyQuery", bound=Query)
AnyBody = TypeVar("AnyBody", bound=Body)


def read_query(call: Call, kind: type[AnyQuery]) -> AnyQuery:
    query = call.http.query
    given = {name: query.getall(name) if name == "tags" else query[name] for name in query}
    try:
        return msgspec.convert(given, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RequestError(f"The query is not valid: {str(error)!a:.300}.") from None


async def read_optional_body(call: Call, kind: type[AnyBody]) -> AnyBody:
    return parse_body(await call.http.read() or b"{}", kind)
