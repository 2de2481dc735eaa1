"""The flags that describe the cluster, and the names and ports that all manifests share."""

import argparse
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from greenroom.cli.flags import integer, number, size
from greenroom.spec.errors import SetupError

HTTP_PORT, MESH_PORT, PROBE_PORT = 8000, 7000, 7080
CONFIG_DIR, SECRET_DIR, CACHE_DIR = "/etc/greenroom/config", "/etc/greenroom/secret", "/cache"
INSTANCE, COMPONENT, NODE = "app.kubernetes.io/instance", "app.kubernetes.io/component", "greenroom/node"
KV_TARGET = 0.7
_LEAST_MEMORY = 256 << 20

Manifest = dict[str, object]


@dataclass(frozen=True)
class Settings:
    name: str
    namespace: str
    image: str
    port: int
    auth: str
    memory: int
    gpu_resource: str
    extra_gateways: int
    volume: list[tuple[str, str]]  # each claim, and where it is mounted
    prometheus: str | None
    max_replicas: int | None
    kv_target: float | None
    pod_monitor: bool

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> "Settings":
        settings = cls(**{name: getattr(arguments, name) for name in cls.__dataclass_fields__})
        paths = [path for _, path in settings.volume]
        if twice := next((path for path in paths if paths.count(path) > 1), None):
            raise SetupError(f"Two volumes are mounted at {twice}.", "Give each --volume its own path.")
        if settings.memory < _LEAST_MEMORY:
            raise SetupError("--memory is too little for any engine.", "Give a size such as 16GiB.")
        return settings

    def metadata(self, suffix: str = "") -> Manifest:
        labels = {"app.kubernetes.io/name": "greenroom", INSTANCE: self.name}
        return {"name": self.name_of(suffix), "namespace": self.namespace, "labels": labels}

    def name_of(self, suffix: str) -> str:
        return f"{self.name}-{suffix}" if suffix else self.name

    def selector(self, component: str = "", node: str = "") -> dict[str, str]:
        labels = {
            "app.kubernetes.io/name": "greenroom",
            INSTANCE: self.name,
            COMPONENT: component,
            NODE: node,
        }
        return {key: value for key, value in labels.items() if value}


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Kubernetes").add_argument
    add("--kubernetes", action="store_true", required=True, help="write manifests to standard output")
    add("--name", type=_name, default="greenroom", help="of the Service and Secret (default: %(default)s)")
    add("--namespace", type=_namespace, default="default", help="default: %(default)s")
    add(
        "--image",
        type=_image,
        default=f"greenroom:{metadata.version('greenroom')}",
        help="built from the Dockerfile (default: %(default)s)",
    )
    add("--port", type=integer(1, 65535), default=HTTP_PORT, help="the Service's (default: %(default)s)")
    add(
        "--auth",
        choices=("key", "tenants", "none"),
        default="key",
        help="the Secret's api-key, its keys.toml, or an open server (default: %(default)s)",
    )
    add("--memory", type=size, default=16 << 30, metavar="SIZE", help="for each worker (default: 16GiB)")
    add(
        "--gpu-resource",
        type=_resource,
        default="nvidia.com/gpu",
        metavar="NAME",
        help="default: %(default)s",
    )
    add(
        "--volume",
        type=_volume,
        action="append",
        default=[],
        metavar="CLAIM:PATH",
        help=f"mount a PersistentVolumeClaim in every pod. At {CACHE_DIR} it keeps the downloads",
    )
    add("--extra-gateways", type=integer(1, 64), default=0, metavar="N", help="pods, beside the topology's")
    add = parser.add_argument_group("scaling with KEDA").add_argument
    add("--prometheus", type=_url, metavar="URL", help="the server that scrapes /metrics")
    add("--max-replicas", type=integer(2, 255), metavar="N", help="for each engine that is in no pool")
    add(
        "--kv-target",
        type=number(lambda share: 0.01 <= share < 1, "from 0.01 to below 1"),
        metavar="SHARE",
        help=f"of an engine's KV blocks in use (default: {KV_TARGET})",
    )
    add("--pod-monitor", action="store_true", help="have the Prometheus Operator scrape /metrics")


def _matching(text: str, pattern: str, kind: str) -> str:
    if not re.fullmatch(pattern, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not {kind}")
    return text


def _name(text: str) -> str:
    """With a node's name and KEDA's prefix, it must fit in 63 characters."""
    kind = "up to 24 small letters, digits and inner dashes, starting with a letter"
    return _matching(text, r"[a-z]([a-z0-9-]{0,22}[a-z0-9])?", kind)


def _namespace(text: str) -> str:
    return _matching(
        text, r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "up to 63 small letters, digits and inner dashes"
    )


def _image(text: str) -> str:
    return _matching(
        text, r"[A-Za-z0-9][A-Za-z0-9_.:/@-]*", "an image's name, such as example.com/greenroom:1"
    )


def _resource(text: str) -> str:
    return _matching(
        text, r"[a-z0-9][a-z0-9.-]*/[A-Za-z0-9][A-Za-z0-9_.-]*", "a resource, such as amd.com/gpu"
    )


def _volume(text: str) -> tuple[str, str]:
    pattern = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?:/[^/:][^:]*"
    claim, _, given = _matching(text, pattern, "CLAIM:PATH, such as models:/models").partition(":")
    path = PurePosixPath(given)
    taken = (CONFIG_DIR, SECRET_DIR, "/tmp", "/dev/shm", "/opt/greenroom")
    if ".." in path.parts or any(PurePosixPath(own).is_relative_to(path) for own in taken):
        raise argparse.ArgumentTypeError(f"a volume at {given} would hide the pod's own files")
    return claim, str(path)


def has_password(url: str) -> bool:
    return "@" in url or "password=" in url.lower()


def _url(text: str) -> str:
    if has_password(text):
        raise argparse.ArgumentTypeError("it holds a password, which would be written into the manifests")
    try:
        parts = urlsplit(text)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://prometheus.monitoring:9090")
    return text
