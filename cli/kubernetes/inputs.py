"""What the pods are given: flags, and files for the ConfigMap. No secret is among them."""

import argparse
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from greenroom.actors.topologies import SHIPPED
from greenroom.cli.flag_words import KEY_FLAGS, flag_words
from greenroom.cli.flags import flag_name, worker_options
from greenroom.cli.gateway_flags import access_options, record_options, telemetry, with_recorder
from greenroom.cli.kubernetes.settings import CACHE_DIR, CONFIG_DIR, Settings, has_password
from greenroom.cli.parts import Flags
from greenroom.kv.tiers.remote import check_url
from greenroom.spec.errors import SetupError
from greenroom.spec.text_files import read_text
from greenroom.spec.topology import MAIN_MODEL, Topology

log = logging.getLogger(__name__)

TOPOLOGY_FILE = "topology.toml"
_TEMPLATE_FILE = "chat_template.jinja"
_MOST_BYTES = 250_000  # `kubectl apply` copies an object into an annotation of at most 256 KiB


@dataclass(frozen=True)
class Inputs:
    words: list[str]
    gateway_words: list[str]
    files: dict[str, str]
    has_secret_remote: bool  # then --kv-remote is not among the words
    num_models: int


def inputs_of(arguments: argparse.Namespace, topology: Topology, flags: Flags, settings: Settings) -> Inputs:
    _check_secrets(arguments, topology)
    access_options(arguments)
    telemetry(arguments)
    with_recorder(topology, record_options(arguments), topology.node_of(topology.gateway))
    _check_writable("--record-dir", arguments.record_dir, settings)
    for name, own in flags.items():
        worker_options(own)
        if own.kv_remote:
            check_url(own.kv_remote)
        _check_paths(name, own, topology, settings)
    file = SHIPPED.get(arguments.topology, Path(arguments.topology))
    files = {TOPOLOGY_FILE: read_text(file)}
    for name, table in topology.models.items():
        if "{" not in (template := str(table.get("chat_template", "{"))):
            if not re.fullmatch(r"[A-Za-z0-9_-][A-Za-z0-9_.-]*", template) or template in (
                TOPOLOGY_FILE,
                _TEMPLATE_FILE,
            ):
                raise SetupError(
                    f"`chat_template` in [models.{name}] is {template!r}, which cannot go into a ConfigMap.",
                    f"Give it a plain file name, such as {name}.jinja, or the template's own text.",
                )
            files[template] = flags[name].chat_template
    is_secret = has_password(arguments.kv_remote or "")
    words = flag_words(
        arguments, but=["chat_template", "api_server_count", *(["kv_remote"] if is_secret else [])]
    )
    if arguments.chat_template is not None:
        files[_TEMPLATE_FILE] = flags[MAIN_MODEL].chat_template
        words.append(f"--chat-template={CONFIG_DIR}/{_TEMPLATE_FILE}")
    if sum(len(text.encode(errors="replace")) for text in files.values()) > _MOST_BYTES:
        raise SetupError("The topology and chat templates are too large for a ConfigMap.", "Shorten them.")
    count = arguments.api_server_count
    return Inputs(words, [f"--api-server-count={count}"] if count else [], files, is_secret, len(flags))


def _check_secrets(arguments: argparse.Namespace, topology: Topology) -> None:
    cures = {
        "api_key": "Put the key in the Secret as api-key.",
        "api_key_file": "Put the file in the Secret as keys.toml, and add --auth tenants.",
        "admin_key": "Put the key in the Secret as admin-key.",
    }
    if given := next((key for key in KEY_FLAGS if getattr(arguments, key) is not None), None):
        raise SetupError(f"{flag_name(given)} cannot be exported: manifests hold no key.", cures[given])
    if has_password(arguments.otlp_traces_endpoint or ""):
        raise SetupError(
            "--otlp-traces-endpoint holds a password, which would be written into the manifests.",
            "Send the traces to a collector in the cluster that needs none.",
        )
    for name, table in topology.models.items():
        if has_password(str(table.get("kv_remote", ""))):
            raise SetupError(
                f"`kv_remote` in [models.{name}] holds a password, and the topology goes into a ConfigMap.",
                "Serve that model as MODEL with --kv-remote, which is then read from the Secret.",
            )


def _check_paths(model: str, flags: argparse.Namespace, topology: Topology, settings: Settings) -> None:
    """A path of this machine means nothing in a pod."""
    table, mounts = topology.models.get(model, {}), [path for _, path in settings.volume]
    for key, found in (("path", flags.model), ("draft_model", flags.draft_model)):
        if not (given := str(table.get(key, found or ""))):
            continue
        if given.startswith("/"):
            if not _is_under(given, mounts):
                log.warning("%s is on no --volume, so the image must hold it.", given)
        elif os.path.exists(found) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(:.+)?", given):  # noqa: PTH110
            raise SetupError(
                f"{given!r} is not a Hugging Face id, and a pod has no such relative path.",
                "Give an id, or an absolute path on a volume: /models/NAME --volume CLAIM:/models.",
            )
    _check_writable("The KV tier's folder", str(table.get("kv_disk_dir", flags.kv_disk_dir or "")), settings)


def _is_under(path: str, folders: list[str]) -> bool:
    return any(PurePosixPath(os.path.normpath(path)).is_relative_to(folder) for folder in folders)


def _check_writable(name: str, folder: str | None, settings: Settings) -> None:
    if folder and not _is_under(folder, [CACHE_DIR, *(path for _, path in settings.volume)]):
        raise SetupError(
            f"{name} {folder!r} is not one that a pod can write to.",
            f"Put it under {CACHE_DIR}, which lasts as long as the pod, or on a --volume.",
        )
