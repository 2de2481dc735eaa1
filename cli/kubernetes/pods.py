"""A workload's Deployment."""

import hashlib
import json
import math

from greenroom.cli.kubernetes.inputs import TOPOLOGY_FILE, Inputs
from greenroom.cli.kubernetes.settings import (
    CACHE_DIR,
    CONFIG_DIR,
    HTTP_PORT,
    MESH_PORT,
    PROBE_PORT,
    SECRET_DIR,
    Manifest,
    Settings,
)
from greenroom.cli.kubernetes.workloads import Workload
from greenroom.spec.errors import SetupError
from greenroom.spec.sizes import ceil_div
from greenroom.spec.topology import Supervision

USER = 10001  # as in the Dockerfile
_UNLISTING_S = 5  # for the Service to stop sending new connections to a pod that is ending
_AFTER_DRAIN_S = 15  # for the streams' last events and the KV tiers' last writes
_DOWNLOAD_S = 1800  # which comes before start_timeout_s begins to count
_PERIOD_S = 5


def mesh_address(settings: Settings, workload: Workload) -> str:
    """Of a pod with one of the topology's gateways, which has a Service for that."""
    return f"{settings.name_of(workload.name)}-link.{settings.namespace}.svc:{MESH_PORT}"


def deployment(
    workload: Workload, everyone: list[Workload], settings: Settings, inputs: Inputs, limits: Supervision
) -> Manifest:
    labels = settings.selector(workload.component, workload.name)
    # A pod does not notice that its files have changed. With another annotation it is replaced.
    annotations = {"greenroom/config": hashlib.sha256(json.dumps(inputs.files).encode()).hexdigest()[:16]}
    if workload.has_gateway and not settings.pod_monitor:
        annotations |= {"prometheus.io/scrape": "true", "prometheus.io/port": str(HTTP_PORT)}
    volumes = _volumes(workload, settings)
    container = {
        "name": "greenroom",
        "image": settings.image,
        "args": _arguments(workload, everyone, settings, inputs),
        "env": _environment(workload, settings, inputs),
        **_ports_and_probes(workload, inputs, limits),
        "resources": _resources(workload, settings),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
    }
    pod = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(limits.drain_timeout_s) + _UNLISTING_S + _AFTER_DRAIN_S,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "topologySpreadConstraints": [
            {
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": settings.selector(workload.component)},
            }
        ],
        "containers": [container],
        "volumes": list(volumes.values()),
    }
    if workload.num_gpus:
        pod["tolerations"] = [{"key": settings.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}]
    # Two pods of a node that cannot be copied would claim the same names.
    rolling = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    spec = {
        **({} if workload.is_scaled else {"replicas": workload.replicas}),  # or each apply would undo KEDA's
        "strategy": rolling if workload.is_copied else {"type": "Recreate"},
        "progressDeadlineSeconds": math.ceil(limits.start_timeout_s) + _DOWNLOAD_S,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod},
    }
    metadata = settings.metadata(workload.name)
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def _arguments(workload: Workload, everyone: list[Workload], settings: Settings, inputs: Inputs) -> list[str]:
    # Kubernetes expands $(NAME) in an argument, and $$ to $.
    words = ["node", f"{CONFIG_DIR}/{TOPOLOGY_FILE}", *(word.replace("$", "$$") for word in inputs.words)]
    words += [f"--name={workload.node}", f"--link-key={SECRET_DIR}/link.key"]
    own = f"$(POD_IP):{MESH_PORT}"
    if workload.has_fixed_address:
        words += [f"--address={mesh_address(settings, workload)}", f"--listen={own}", *inputs.gateway_words]
    else:
        words += [f"--address={own}", *(["--replica=$(POD_NAME)"] if workload.is_copied else [])]
    if workload.has_gateway:
        words.append("--host=0.0.0.0")
        words += [f"--api-key-file={SECRET_DIR}/keys.toml"] if settings.auth == "tenants" else []
    gateways = (other for other in everyone if other.has_fixed_address and other is not workload)
    words += [f"--peer={other.node}={mesh_address(settings, other)}" for other in gateways]
    words += ["--kv-remote-variable=KV_REMOTE"] if inputs.has_secret_remote else []
    return [*words, f"--reserved-cpus={workload.num_cpus}", f"--probes=$(POD_IP):{PROBE_PORT}"]


def _environment(workload: Workload, settings: Settings, inputs: Inputs) -> list[Manifest]:
    def secret(name: str, key: str, optional: bool) -> Manifest:
        return {
            "name": name,
            "valueFrom": {"secretKeyRef": {"name": settings.name, "key": key, "optional": optional}},
        }

    variables: list[Manifest] = [
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "HOME", "value": CACHE_DIR},  # every library's cache is under it
        secret("HF_TOKEN", "hf-token", optional=True),
    ]
    if not workload.num_gpus:  # a GPU image may be shown cards that are other pods'
        variables.append({"name": "CUDA_VISIBLE_DEVICES", "value": "-1"})
    if inputs.has_secret_remote:
        variables.append(secret("KV_REMOTE", "kv-remote", optional=False))
    if workload.has_gateway:
        variables.append(secret("GREENROOM_ADMIN_KEY", "admin-key", optional=True))
        if settings.auth == "key":  # if it were optional, a mistake in the Secret would open the server
            variables.append(secret("GREENROOM_API_KEY", "api-key", optional=False))
    if taken := {str(variable["name"]) for variable in variables}.intersection(workload.secret_variables):
        raise SetupError(
            f"The topology reads ${min(taken)}, which pods use already.", "Name another variable."
        )
    return variables + [secret(name, name, optional=False) for name in workload.secret_variables]


def _ports_and_probes(workload: Workload, inputs: Inputs, limits: Supervision) -> Manifest:
    def probe(port: str, path: str, within_s: float) -> Manifest:
        return {
            "httpGet": {"path": path, "port": port},
            "periodSeconds": _PERIOD_S,
            "timeoutSeconds": _PERIOD_S,
            "failureThreshold": math.ceil(within_s / _PERIOD_S),
        }

    ports = {"link": MESH_PORT, "probes": PROBE_PORT} | ({"http": HTTP_PORT} if workload.has_gateway else {})
    found: Manifest = {
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "startupProbe": probe("probes", "/started", limits.start_timeout_s + _DOWNLOAD_S),
        "readinessProbe": probe("probes", "/ready", 2 * _PERIOD_S),
        "livenessProbe": probe("probes", "/live", max(30, 3 * limits.hang_timeout_s)),
    }
    if workload.has_gateway:
        if inputs.num_models == 1:  # or one with no engine would take the others out of the Service too
            found["readinessProbe"] = probe("http", "/health", 3 * _PERIOD_S)
        found["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", str(_UNLISTING_S)]}}}
    return found


def _resources(workload: Workload, settings: Settings) -> Manifest:
    """No CPU limit: the kernels' threads wait for each other, so throttling one stalls them all."""
    limits = {"memory": f"{ceil_div(workload.memory, 1 << 20)}Mi"}  # the default KV cache is sized from it
    if workload.num_gpus:
        limits[settings.gpu_resource] = str(workload.num_gpus)
    return {"requests": {"cpu": str(workload.num_cpus), **limits}, "limits": limits}


def _volumes(workload: Workload, settings: Settings) -> dict[str, Manifest]:
    """By where each is mounted."""
    files = ["link.key", *(["keys.toml"] if workload.has_gateway and settings.auth == "tenants" else [])]
    items = [{"key": file, "path": file} for file in files]
    volumes: dict[str, Manifest] = {
        CONFIG_DIR: {"name": "config", "configMap": {"name": settings.name}},
        SECRET_DIR: {
            "name": "secret",
            "secret": {"secretName": settings.name, "items": items, "defaultMode": 0o440},
        },
        CACHE_DIR: {"name": "cache", "emptyDir": {}},
        "/tmp": {"name": "tmp", "emptyDir": {}},
    }
    if workload.num_workers:  # NCCL needs more than a container's 64 MB
        in_memory = {"medium": "Memory", "sizeLimit": f"{workload.num_workers}Gi"}
        volumes["/dev/shm"] = {"name": "shm", "emptyDir": in_memory}
    for number, (claim, path) in enumerate(settings.volume):
        volumes[path] = {"name": f"claim-{number}", "persistentVolumeClaim": {"claimName": claim}}
    return volumes
