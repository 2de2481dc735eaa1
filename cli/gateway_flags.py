"""The flags that say who may use a server, how much, and what it reports."""

import argparse
import contextlib
import os
import re
from importlib import util
from pathlib import Path

import msgspec

from greenroom.cli.flags import integer
from greenroom.spec.errors import SetupError
from greenroom.spec.keys import declared_digest, load_key_file
from greenroom.spec.logs import LOG_FORMATS
from greenroom.spec.options import AccessOptions, QueueLimits, Telemetry
from greenroom.spec.topology import Topology

_MOST_GATEWAYS = 64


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
