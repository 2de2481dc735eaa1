"""The flags that spread a model over several processes, and the hosts that they add."""

import argparse
import math

from msgspec.structs import replace

from greenroom.cli.flags import flag_name, integer
from greenroom.spec.block_layout import PAGE_TOKENS
from greenroom.spec.cache_shape import shape_cache
from greenroom.spec.errors import SetupError
from greenroom.spec.families.foreign import TRANSFORMERS
from greenroom.spec.options import ServedModel
from greenroom.spec.parallel import LAYOUT_KEYS, MOST_RANKS, Layout
from greenroom.spec.sharding import check_layout
from greenroom.spec.sizes import round_up
from greenroom.spec.topology import ActorSpec, HostSpec, Topology, automatic_name

_EXPERT_KEYS = ("expert_parallel_size", "max_expert_parallel_size")
PARALLEL_FLAGS = (*LAYOUT_KEYS, *_EXPERT_KEYS, "expert_overlap_rows")

_MEANINGS = {
    "tensor_parallel_size": "ranks that divide each layer's heads and MLP",
    "pipeline_parallel_size": "stages that divide the layers",
    "decode_context_parallel_size": "tensor-parallel ranks that divide their KV by position",
    "expert_parallel_size": "workers that hold the experts, apart from attention",
    "max_expert_parallel_size": "as many as /scale_elastic_ep may ask for",
    "expert_overlap_rows": "the fewest rows at which attention and expert workers overlap; 0 is never",
}


def add_parallel_arguments(parser: argparse.ArgumentParser, keys: tuple[str, ...] = PARALLEL_FLAGS) -> None:
    add = parser.add_argument_group("parallelism").add_argument
    for key in keys:
        limits = (0, 2**20) if key == "expert_overlap_rows" else (1, MOST_RANKS)
        add(flag_name(key), type=integer(*limits), metavar="N", help=_MEANINGS[key])


def flagged_layout(flags: argparse.Namespace) -> Layout:
    return Layout.of(*(getattr(flags, key) for key in LAYOUT_KEYS))


def engine_layouts(topology: Topology, model: str, flags: argparse.Namespace) -> dict[str, Layout]:
    """By worker."""
    default = flagged_layout(flags)
    return {
        worker: topology.engine_of(worker)[1].layout or default
        for worker in topology.serving(model, "worker")
    }


def with_parallel_hosts(topology: Topology, model: str, flags: argparse.Namespace) -> Topology:
    """For a model whose actors are placed. A second time, it adds nothing."""
    for worker, layout in engine_layouts(topology, model, flags).items():
        topology = topology.with_ranks(worker, layout.num_ranks)
    if size := flags.expert_parallel_size:
        node = topology.node_of(topology.serving(model, "router")[0])
        names = [automatic_name(model, f"experts{i}") for i in range(flags.max_expert_parallel_size or size)]
        new = [name for name in names if name not in topology.actors]
        hosts = topology.hosts | {name: HostSpec(node=node, standby=name in names[size:]) for name in new}
        actors = topology.actors | {name: ActorSpec("experts", name, model) for name in new}
        topology = replace(topology, hosts=hosts, actors=actors).with_balancer(model)
    return topology


def check_parallel_flags(flags: argparse.Namespace, topology: Topology, model: str) -> None:
    """What needs no checkpoint."""
    size, most = flags.expert_parallel_size, flags.max_expert_parallel_size
    if most and most < (size or math.inf):
        raise SetupError(
            "--max-expert-parallel-size needs an --expert-parallel-size that is no larger.", "Correct one."
        )
    if size and any("." not in name for name in topology.serving(model, "experts")):
        raise SetupError(
            "--expert-parallel-size adds expert workers, and the topology has its own.", "Leave it out."
        )
    placed = topology.placing(model, True)
    layouts = engine_layouts(placed, model, flags)
    given = next((key for key in LAYOUT_KEYS if getattr(flags, key)), None)
    if given and layouts and all(placed.engine_of(worker)[1].layout for worker in layouts):
        raise SetupError(
            f"{flag_name(given)} does nothing, since every engine has sizes of its own.", "Leave it out."
        )
    can_overlap = (size or topology.serving(model, "experts")) and Layout() in layouts.values()
    if flags.expert_overlap_rows is not None and not can_overlap:
        raise SetupError(
            "--expert-overlap-rows needs expert workers, and an engine of one rank.", "Leave it out."
        )
    if (count := max((layout.num_ranks for layout in layouts.values()), default=1)) > MOST_RANKS:
        raise SetupError(f"The sizes give an engine {count} ranks.", f"Give it at most {MOST_RANKS}.")
    if len({(each.tensor, each.context) for each in layouts.values()}) > 1 and not topology.mixed_numerics:
        raise SetupError(
            "A model has engines of different tensor or context-parallel sizes, "
            "whose answers differ in their last bits.",
            "To accept that, write mixed_numerics = true at the top of the topology.",
        )


def fit_to_layouts(
    served: ServedModel, topology: Topology, model: str, flags: argparse.Namespace
) -> ServedModel:
    """Checks that the model can be divided so. Every engine's blocks grow to suit any one's stripes."""
    config, layouts = served.checkpoint.config, engine_layouts(topology, model, flags)
    experts_are_apart = bool(topology.serving(model, "experts"))
    if not experts_are_apart and all(layout == Layout() for layout in layouts.values()):
        return served
    for obstacle, is_there in (
        ("an encoder", served.checkpoint.task != "generate"),
        ("the transformers back end", TRANSFORMERS in (config.family, served.worker.backend)),
        ("a drafting head", served.draft.head),
        ("--sparse-attention", served.worker.sparse_attention),
        ("--hisparse", served.worker.hisparse_bytes is not None),
    ):
        if is_there:
            raise SetupError(
                f"Parallel ranks and expert workers cannot be used with {obstacle}.", "Leave one of them out."
            )
    if experts_are_apart and (
        not config.num_local_experts or len(config.dense_layers) == config.num_hidden_layers
    ):
        raise SetupError(f"{flags.model} has no experts for expert workers to hold.", "Leave them out.")
    for worker, layout in layouts.items():
        name, engine = topology.engine_of(worker)
        check_layout(config, layout, f"`{{}}` in [engines.{name}]".format if engine.layout else flag_name)
    has_groups = len(shape_cache(config.cache_stores, PAGE_TOKENS, "float16").groups) > 1
    if has_groups and len(set(layouts.values())) > 1:
        raise SetupError(
            f"The engines of {flags.model} have different layouts, but its blocks hold windows or states.",
            "Only blocks without those can pass between layouts. Give the engines the same sizes.",
        )
    pages = math.lcm(*(layout.context for layout in layouts.values()))
    batch = replace(served.batch, block_size=round_up(served.batch.block_size, pages * PAGE_TOKENS))
    options = replace(served.worker, expert_overlap_rows=flags.expert_overlap_rows)
    return replace(served, batch=batch, worker=options)
