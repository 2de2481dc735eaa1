"""What a request to a virtual model must carry, since the model that will answer it is not known yet."""

from msgspec.structs import replace

from greenroom.gateway.openai.translate import settled_sampling
from greenroom.gateway.route import Call
from greenroom.gateway.sessions.fields import session_of
from greenroom.spec.checkpoint import GenerationDefaults
from greenroom.spec.records import REPLAY_PREFIX
from greenroom.transport.messages import LEFT_OUT, Generate, Wishes

NO_DEFAULTS = GenerationDefaults(**dict.fromkeys(GenerationDefaults.__struct_fields__, LEFT_OUT))


def with_defaults(request: Generate, defaults: GenerationDefaults) -> Generate:
    """Fills in what was left out of a request that was made with NO_DEFAULTS."""
    usual = settled_sampling(defaults)
    missing = {name: value for name, value in usual.items() if getattr(request.sampling, name) == LEFT_OUT}
    most = defaults.max_new_tokens if request.default_max_tokens == LEFT_OUT else request.default_max_tokens
    return replace(request, sampling=replace(request.sampling, **missing), default_max_tokens=most)


def wishes_of(call: Call, request: Generate) -> Wishes:
    headers = call.http.headers
    session = session_of(ascii(key) if (key := headers.get("x-session-id")) else None, None, None)
    directives = {word.strip() for word in ",".join(headers.getall("Cache-Control", ())).lower().split(",")}
    if request.request_id.startswith(REPLAY_PREFIX):
        directives.add("no-store")
    return Wishes(
        session=session.key if session else "",
        has_own_seed=getattr(call.body, "seed", None) is not None,
        reads_cache=not directives & {"no-cache", "no-store"},
        writes_cache="no-store" not in directives,
    )
