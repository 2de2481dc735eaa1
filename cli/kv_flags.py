"""The flags of the KV tiers, sessions and events."""

import argparse
import socket
from pathlib import Path

from greenroom.cli.flags import flag_name, number, seconds, size
from greenroom.kv.tiers.disk import check_folder
from greenroom.kv.tiers.remote import check_url
from greenroom.spec.errors import SetupError
from greenroom.spec.machine import free_memory
from greenroom.spec.options import KV_CODECS, EventOptions, SessionOptions, TierOptions
from greenroom.spec.sizes import format_size

_TIERS = ("kv_ram_size", "kv_disk_dir", "kv_remote")
_LEAST_TIER_BYTES = 4096  # what the smallest block takes on disk
# Each flag does something only beside one of these.
_NEEDS = {
    "kv_disk_size": ("kv_disk_dir",),
    "kv_codec": ("kv_disk_dir", "kv_remote"),
    "kv_read_timeout": _TIERS,
    "kv_events_topic": ("kv_events",),
}
KV_FLAGS = (*_TIERS, *_NEEDS, "kv_session_ttl", "kv_session_quota", "kv_events")
_quota = number(lambda share: 0 <= share <= 1, "from 0 to 1")


def _some_size(text: str) -> int:
    if size(text) < _LEAST_TIER_BYTES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is {format_size(size(text))}, too little for a tier; give a size such as 8GB"
        )
    return size(text)


def add_kv_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("KV tiers").add_argument
    add("--kv-ram-size", type=_some_size, metavar="SIZE", help="keep this much KV in host memory")
    add("--kv-disk-dir", metavar="DIR", help="keep KV in this folder, across restarts")
    add("--kv-disk-size", type=_some_size, metavar="SIZE", help="the most that it holds (default: 20GB)")
    add("--kv-remote", metavar="URL", help="share KV through Valkey or Redis: valkey://HOST:PORT")
    add("--kv-codec", choices=KV_CODECS, help="store about 4 bits a value on disk and remotely; lossy")
    add(
        "--kv-read-timeout",
        type=seconds,
        metavar="SECONDS",
        help="for each read from the tiers (default: 1)",
    )
    add("--kv-session-ttl", type=seconds, metavar="SECONDS", help="for a prompt_cache_key (default: 1800)")
    add("--kv-session-quota", type=_quota, metavar="SHARE", help="that a tenant may keep (default: 0.25)")
    add(
        "--kv-events",
        metavar="ENDPOINT",
        help="publish llm-d's KV events, with prompts' token ids, by ZeroMQ",
    )
    add("--kv-events-topic", metavar="TOPIC", help="default: kv@HOSTNAME@MODEL")


def disk_folder(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise SetupError(f"There is no home folder for {text}.", "Write the path in full.") from None


def check_kv_flags(flags: argparse.Namespace) -> None:
    given = [key for key in KV_FLAGS if getattr(flags, key) is not None]
    for key in given:
        if getattr(flags, key) == "":
            raise SetupError(f"{flag_name(key)} is empty.", "Give it a value, or leave it out.")
        if key in _NEEDS and not set(_NEEDS[key]) & set(given):
            raise SetupError(
                f"{flag_name(key)} needs {' or '.join(map(flag_name, _NEEDS[key]))}.",
                "Add that, or leave it out.",
            )
    if given and not flags.enable_prefix_caching:
        raise SetupError(
            f"{flag_name(given[0])} needs prefix caching.", "Leave out --no-enable-prefix-caching."
        )
    if flags.kv_codec and flags.exact:
        raise SetupError("--kv-codec is lossy, and so cannot keep --exact.", "Leave one of them out.")
    if flags.kv_codec and flags.kv_cache_dtype in ("fp8", "fp8_e4m3", "int8"):
        raise SetupError(
            f"--kv-codec cannot compress a cache of {flags.kv_cache_dtype}.", "Leave one of them out."
        )


def check_tiers(flags: argparse.Namespace) -> None:
    """Whether this machine can have them. It makes the disk tier's folder."""
    if flags.kv_ram_size and flags.kv_ram_size > (free := free_memory()):
        raise SetupError(f"--kv-ram-size is more than the {format_size(free)} that is free.", "Lower it.")
    if flags.kv_remote:
        check_url(flags.kv_remote)
    if flags.kv_disk_dir:
        flags.kv_disk_dir = str(disk_folder(flags.kv_disk_dir).absolute())
        check_folder(Path(flags.kv_disk_dir))


def tier_options(flags: argparse.Namespace) -> TierOptions:
    defaults = TierOptions()
    return TierOptions(
        ram_bytes=flags.kv_ram_size or 0,
        disk_dir=flags.kv_disk_dir,
        disk_bytes=flags.kv_disk_size or defaults.disk_bytes,
        remote=flags.kv_remote,
        codec=flags.kv_codec,
        read_timeout_s=flags.kv_read_timeout or defaults.read_timeout_s,
    )


def session_options(flags: argparse.Namespace) -> SessionOptions:
    defaults = SessionOptions()
    quota = defaults.quota if flags.kv_session_quota is None else flags.kv_session_quota
    return SessionOptions(ttl_s=flags.kv_session_ttl or defaults.ttl_s, quota=quota)


def event_options(flags: argparse.Namespace) -> EventOptions | None:
    if flags.kv_events is None:
        return None
    topic = flags.kv_events_topic or f"kv@{socket.gethostname()}@{flags.served_model_name[0]}"
    return EventOptions(endpoint=flags.kv_events, topic=topic)
