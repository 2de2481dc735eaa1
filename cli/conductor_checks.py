"""Checks the topology's virtual models against the served ones. No upstream is contacted."""

import argparse
from collections.abc import Mapping

from greenroom.cli.lora_flags import lora_modules
from greenroom.cli.tenant_checks import check_tenants
from greenroom.spec.auto import Tenants
from greenroom.spec.conducting import Conducting, check_models, upstream_key
from greenroom.spec.options import ServedModel
from greenroom.spec.topology import Topology


def named_models(flags: Mapping[str, argparse.Namespace]) -> dict[str, str | None]:
    """The names that are served from the start, with their tasks as far as the flags tell."""
    adapters = {name: "generate" for each in flags.values() for name, _ in lora_modules(each)}
    return {**dict.fromkeys(name for each in flags.values() for name in each.served_model_name), **adapters}


def check_conductor(
    topology: Topology, node: str, flags: Mapping[str, argparse.Namespace], key_file: str | None
) -> None:
    """Before any download. Only a gateway's node knows every model and tenant."""
    if (conductor := topology.service("conductor")) is None:
        return
    spec = topology.conducting
    if topology.gateways_on(node):
        check_models(spec, named_models(flags))
        _check_tenants(spec, key_file)
    if topology.node_of(conductor) == node:
        for name, upstream in spec.upstreams.items():
            upstream_key(name, upstream)


def check_tasks(topology: Topology, node: str, models: Mapping[str, ServedModel]) -> None:
    if topology.gateways_on(node):
        tasks = {name: model.checkpoint.task for model in models.values() for name in model.names}
        check_models(topology.conducting, tasks, may_have_more=True)


def _check_tenants(spec: Conducting, key_file: str | None) -> None:
    signals = spec.auto.signals if spec.auto else {}
    uses = {f"[upstreams.{name}]": each.tenants for name, each in spec.upstreams.items()}
    uses |= {f"[auto.signals.{name}]": s.tenants for name, s in signals.items() if isinstance(s, Tenants)}
    check_tenants(uses, key_file)
