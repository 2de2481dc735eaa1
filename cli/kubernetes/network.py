"""The Services, and who may connect to the pods."""

from greenroom.cli.kubernetes.settings import HTTP_PORT, MESH_PORT, Manifest, Settings
from greenroom.cli.kubernetes.workloads import Workload


def http_service(settings: Settings) -> Manifest:
    ports = [{"name": "http", "port": settings.port, "targetPort": "http"}]
    spec = {"selector": settings.selector("gateway"), "ports": ports}
    return {"apiVersion": "v1", "kind": "Service", "metadata": settings.metadata(), "spec": spec}


def link_service(workload: Workload, settings: Settings) -> Manifest:
    """The address at which the other pods find a gateway's."""
    spec = {
        "selector": settings.selector(workload.component, workload.name),
        "ports": [{"name": "link", "port": MESH_PORT, "targetPort": "link"}],
        "publishNotReadyAddresses": True,  # it is ready only once an engine has joined it
    }
    if workload.serves_blocks:  # the name must then be the pod's own address
        spec["clusterIP"] = "None"
    metadata = settings.metadata(f"{workload.name}-link")
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def network_policy(settings: Settings) -> Manifest:
    """KV transfers and collectives take any free port, so the pods may reach each other on all."""
    own = {"matchLabels": settings.selector()}
    ingress = [{"from": [{"podSelector": own}]}, {"ports": [{"protocol": "TCP", "port": HTTP_PORT}]}]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": settings.metadata(),
        "spec": {"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress},
    }
