"""What adds and removes pods: KEDA with its metrics, and the budget for evictions."""

from greenroom.cli.kubernetes.settings import INSTANCE, KV_TARGET, Manifest, Settings
from greenroom.cli.kubernetes.workloads import Workload

_CALM_S = 300  # before a pod goes, with its prefix cache


def kv_pressure(workload: Workload, settings: Settings) -> str:
    """In PromQL: how many of its pods the blocks in use would fill."""
    stems = "|".join(stem.replace(".", "[.]") for stem in workload.engines)
    labels = f'namespace="{settings.namespace}", app_kubernetes_io_instance="{settings.name}"'
    series = f'greenroom:engine_kv_usage{{{labels}, engine=~"({stems})[.][^.]+"}}'
    # Every gateway reports every engine. The sum comes first, or a pod that has gone would go on counting.
    total = f"avg_over_time(sum(max by (engine) ({series}))[1m:10s])"
    return total if len(workload.engines) == 1 else f"{total} / {len(workload.engines)}"


def scaled_object(workload: Workload, settings: Settings) -> Manifest:
    one_a_minute = [{"type": "Pods", "value": 1, "periodSeconds": 60}]
    behavior = {"scaleDown": {"stabilizationWindowSeconds": _CALM_S, "policies": one_a_minute}}
    trigger = {
        "serverAddress": settings.prometheus,
        "query": kv_pressure(workload, settings),
        "threshold": f"{settings.kv_target or KV_TARGET:g}",
        "ignoreNullValues": "false",  # no figure is an error, and not a reason to shrink
    }
    spec = {
        "scaleTargetRef": {"name": settings.name_of(workload.name)},
        "minReplicaCount": workload.least,
        "maxReplicaCount": workload.most,
        "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
        "triggers": [{"type": "prometheus", "metricType": "AverageValue", "metadata": trigger}],
    }
    metadata = settings.metadata(workload.name)
    return {"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", "metadata": metadata, "spec": spec}


def pod_monitor(settings: Settings) -> Manifest:
    endpoint: Manifest = {"port": "http", "path": "/metrics", "interval": "10s"}
    if key := {"key": "api-key", "tenants": "metrics-key"}.get(settings.auth):
        endpoint["authorization"] = {"credentials": {"name": settings.name, "key": key}}
    spec = {
        "selector": {"matchLabels": settings.selector("gateway")},
        "podTargetLabels": [INSTANCE],
        "podMetricsEndpoints": [endpoint],
    }
    metadata = settings.metadata()
    return {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PodMonitor",
        "metadata": metadata,
        "spec": spec,
    }


def disruption_budget(component: str, settings: Settings) -> Manifest:
    """One pod at a time, so that another can take over its streams and no drain is blocked for ever."""
    spec = {
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
        "selector": {"matchLabels": settings.selector(component)},
    }
    metadata = settings.metadata(component)
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}
