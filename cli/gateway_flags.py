"""The flags that say who may use a server, how much, and what it reports."""

import argparse
import contextlib
import os
import re
import tempfile
from importlib import util
from pathlib import Path

import msgspec

from greenroom.cli.flags import integer, size
from greenroom.spec.errors import SetupError
from greenroom.spec.keys import declared_digest, load_key_file
from greenroom.spec.logs import LOG_FORMATS
from greenroom.spec.options import AccessOptions, QueueLimits, RecordOptions, Telemetry
from greenroom.spec.records import MOST_RECORDS
from greenroom.spec.sizes import format_size
from greenroom.spec.topology import MAIN_MODEL, Topology

_MOST_GATEWAYS = 64
_LEAST_RECORD_BYTES = 10**5


def add_gateway_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("access").add_argument
    add(
        "--api-key",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="keys of one tenant (default: $GREENROOM_API_KEY or $VLLM_API_KEY)",
    )
    add("--api-key-file", metavar="FILE", help="a TOML file of tenants and their keys")
    add("--admin-key", metavar="KEY", help="for changes under /admin (default: $GREENROOM_ADMIN_KEY)")
    add("--allowed-origins", nargs="+", default=[], metavar="URL", help="web pages that may call, or *")
    meaning = "gateway processes on the port, each with its own tokenizer (default: as in the topology)"
    add("--api-server-count", type=integer(1, _MOST_GATEWAYS), metavar="N", help=meaning)
    defaults = QueueLimits()
    for flag, meaning in (
        ("max_num_queued_reqs", "the most answers open at once"),
        ("max_num_queued_tokens", "the most prompt tokens waiting"),
    ):
        name, default = f"--{flag.replace('_', '-')}", getattr(defaults, flag)
        add(name, type=integer(1), default=default, metavar="N", help=f"{meaning} (default: {default})")
    add = parser.add_argument_group("logs and traces").add_argument
    add("--log-format", choices=LOG_FORMATS, default="text", help="default: %(default)s")
    add("--access-log", action=argparse.BooleanOptionalAction, default=True, help="a line for each request")
    add(
        "--enable-log-requests",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="also log each request's body, prompts included",
    )
    # vLLM's spellings
    add("--disable-uvicorn-access-log", dest="access_log", action="store_false", help=argparse.SUPPRESS)
    add("--disable-log-requests", dest="enable_log_requests", action="store_false", help=argparse.SUPPRESS)
    add("--otlp-traces-endpoint", metavar="URL", help="an OTLP/HTTP collector for OpenTelemetry spans")
    _add_record_arguments(parser)


def _add_record_arguments(parser: argparse.ArgumentParser) -> None:
    add, defaults = parser.add_argument_group("records of requests").add_argument, RecordOptions()
    meaning = "keep each request and its answer, for the console and `greenroom replay`"
    add("--record", action="store_true", help=f"{meaning}. The flags below imply this")
    meaning = f"the most in memory (default: {defaults.count})"
    add("--record-count", type=integer(1, MOST_RECORDS), metavar="N", help=meaning)
    meaning = f"the most memory for them (default: {format_size(defaults.memory_bytes)})"
    add("--record-size", type=_record_size, metavar="SIZE", help=meaning)
    add("--record-dir", metavar="DIR", help="also write them to this folder")
    meaning = f"the most that it holds (default: {format_size(defaults.folder_bytes)})"
    add("--record-dir-size", type=_record_size, metavar="SIZE", help=meaning)


def _record_size(text: str) -> int:
    if (count := size(text)) < _LEAST_RECORD_BYTES:
        raise argparse.ArgumentTypeError(f"{text!r} is less than {format_size(_LEAST_RECORD_BYTES)}")
    return count


def record_options(arguments: argparse.Namespace) -> RecordOptions | None:
    """None unless a flag asks for records."""
    if arguments.record_dir == "":
        raise SetupError("--record-dir is empty.", "Name a folder, or leave it out.")
    if arguments.record_dir_size and not arguments.record_dir:
        raise SetupError("--record-dir-size needs --record-dir.", "Name a folder, or leave it out.")
    fields = {
        "count": arguments.record_count,
        "memory_bytes": arguments.record_size,
        "folder": arguments.record_dir and str(Path(arguments.record_dir).absolute()),
        "folder_bytes": arguments.record_dir_size,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    return RecordOptions(**given) if given or arguments.record else None


def with_recorder(topology: Topology, options: RecordOptions | None, node: str) -> Topology:
    """On a host of its own, so that records outlive a gateway. Only its node's flags count."""
    declared = topology.service("recorder")
    if topology.node_of(declared or topology.gateway) != node:
        return topology
    if declared and options is None:  # users' text is kept only by an explicit choice
        raise SetupError(
            f"The topology has the recorder {declared!r}, but nothing is to be recorded.",
            "Add --record, or remove that actor.",
        )
    return topology.with_service("recorder", apart=True) if options else topology


def make_record_folder(topology: Topology, options: RecordOptions, node: str) -> None:
    if not (options.folder and topology.on_node(node, MAIN_MODEL, "recorder")):
        return
    folder = Path(options.folder)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(
            f"Cannot write records to {str(folder)!r}: {error.strerror}.", "Give --record-dir another folder."
        ) from None


def with_api_servers(topology: Topology, arguments: argparse.Namespace, node: str) -> Topology:
    if (count := arguments.api_server_count) is None:
        return topology
    present = len(topology.gateways_on(node))
    if not present or count < present:
        where = f"the node {node!r} has" if node else "the topology has"
        raise SetupError(
            f"--api-server-count is {count}, and {where} {present or 'no'} gateways.",
            "Leave it out. It only adds gateways beside one that is there.",
        )
    return topology.with_gateways(node, count)


def access_options(arguments: argparse.Namespace) -> AccessOptions:
    # A variable that is set but empty is refused: a secret that failed to load must not open the server.
    from_environment = [
        os.environ[name] for name in ("GREENROOM_API_KEY", "VLLM_API_KEY") if name in os.environ
    ]
    where = "--api-key" if arguments.api_key else "$GREENROOM_API_KEY or $VLLM_API_KEY"
    api_keys = tuple(declared_digest(key, where) for key in arguments.api_key or from_environment[:1])
    admin = os.environ.get("GREENROOM_ADMIN_KEY") if arguments.admin_key is None else arguments.admin_key
    admin_key = None if admin is None else declared_digest(admin, "--admin-key or $GREENROOM_ADMIN_KEY")
    key_file = None if arguments.api_key_file is None else Path(arguments.api_key_file).absolute()
    if admin_key in (*api_keys, *(load_key_file(key_file) if key_file else ())):
        raise SetupError("The admin key is also an API key.", "Give --admin-key a key of its own.")
    origins = tuple(_origin(text) for word in arguments.allowed_origins for text in _listed(word))
    return AccessOptions(
        api_keys=api_keys,
        admin_key=admin_key,
        key_file=str(key_file) if key_file else None,
        allowed_origins=origins,
    )


def _listed(word: str) -> list[str]:
    """vLLM takes a JSON list."""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(word, type=list[str])
    return [word]


def _origin(text: str) -> str:
    scheme, found, host = text.removesuffix("/").lower().partition("://")
    if text != "*" and not (
        found and re.fullmatch(r"[a-z][a-z0-9+.-]*", scheme) and host and "/" not in host
    ):
        raise SetupError(
            f"--allowed-origins has {text!r}, which is not an origin.",
            "Give a scheme and a host, such as http://localhost:3000, or *.",
        )
    return scheme + found + host


def queue_limits(arguments: argparse.Namespace) -> QueueLimits:
    return QueueLimits(**{name: getattr(arguments, name) for name in QueueLimits.__struct_fields__})


def telemetry(arguments: argparse.Namespace) -> Telemetry:
    endpoint = arguments.otlp_traces_endpoint
    return Telemetry(
        log_format=arguments.log_format,
        access_log=arguments.access_log,
        log_requests=arguments.enable_log_requests,
        otlp_traces_endpoint=None if endpoint is None else _traces_url(endpoint),
    )


def _traces_url(endpoint: str) -> str:
    try:
        util.find_spec("opentelemetry.sdk.trace")
        util.find_spec("opentelemetry.exporter.otlp.proto.http.trace_exporter")
    except ModuleNotFoundError:
        raise SetupError(
            "--otlp-traces-endpoint needs OpenTelemetry.", "Install the extra: pip install 'greenroom[otel]'."
        ) from None
    if not endpoint.startswith(("http://", "https://")):
        raise SetupError(
            f"--otlp-traces-endpoint {endpoint!r} is not an HTTP address; gRPC is not supported.",
            "Give the collector's OTLP/HTTP port, such as http://localhost:4318.",
        )
    base = endpoint.rstrip("/")
    return endpoint if base.count("/") > 2 else f"{base}/v1/traces"
