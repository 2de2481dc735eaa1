"""From a topology and the server's flags to all the manifests."""

import argparse
import copy
import shlex

from greenroom.actors.topologies import find_topology
from greenroom.cli.deployment import settle_flags
from greenroom.cli.gateway_flags import with_api_servers
from greenroom.cli.kubernetes.inputs import Inputs, inputs_of
from greenroom.cli.kubernetes.network import http_service, link_service, network_policy
from greenroom.cli.kubernetes.pods import deployment
from greenroom.cli.kubernetes.scaling import disruption_budget, pod_monitor, scaled_object
from greenroom.cli.kubernetes.settings import Manifest, Settings
from greenroom.cli.kubernetes.workloads import secret_variables, workloads_of
from greenroom.cli.kubernetes.yaml_text import yaml_text
from greenroom.cli.parts import addressed, flags_of, nodes_of
from greenroom.cli.replicas import templates
from greenroom.cli.reservations import with_devices


def export(arguments: argparse.Namespace) -> str:
    settings, given = Settings.of(arguments), find_topology(arguments.topology)
    flags = flags_of(arguments, given)
    topology = templates(given, flags)
    as_pods = addressed(topology, dict.fromkeys(nodes_of(topology), ""))
    for node in as_pods.nodes:
        settle_flags(copy.deepcopy(flags), as_pods, node)
        if topology.gateways_on(node):
            topology = with_api_servers(topology, arguments, node)
    inputs = inputs_of(arguments, given, flags, settings)
    workloads = workloads_of(with_devices(topology, flags, has_gpus=False), flags, settings)
    components = dict.fromkeys(workload.component for workload in workloads)
    manifests: list[Manifest] = [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": settings.metadata(), "data": inputs.files},
        network_policy(settings),
        http_service(settings),
        *(link_service(workload, settings) for workload in workloads if workload.has_fixed_address),
        *(deployment(each, workloads, settings, inputs, topology.supervision) for each in workloads),
        *(disruption_budget(component, settings) for component in components),
        *(scaled_object(workload, settings) for workload in workloads if workload.is_scaled),
        *([pod_monitor(settings)] if settings.pod_monitor else []),
    ]
    return _preface(settings, inputs, secret_variables(topology, topology.hosts)) + yaml_text(manifests)


def _preface(settings: Settings, inputs: Inputs, variables: list[str]) -> str:
    words = ["kubectl", "-n", settings.namespace, "create", "secret", "generic", settings.name]
    words.append("--from-file=link.key")
    if settings.auth == "key":
        words.append("--from-literal=api-key=KEY")
    elif settings.auth == "tenants":
        words += ["--from-file=keys.toml", *(["--from-literal=metrics-key=KEY"] * settings.pod_monitor)]
    words += ["--from-literal=kv-remote=URL"] * inputs.has_secret_remote
    words += [f"--from-literal={variable}=VALUE" for variable in variables]
    return (
        "# Written by `greenroom topology export --kubernetes`. First make the Secret that it refers to:\n"
        f"#   greenroom keygen link.key\n#   {shlex.join(words)}\n"
        "# The Secret may also hold an admin-key and an hf-token.\n"
    )
