"""The real router and schedulers over invented workers, with messages in any order that hosts allow."""

import itertools
import random
from collections import Counter, defaultdict, deque
from functools import partial
from types import SimpleNamespace

from msgspec.structs import replace

from greenroom.actors.router.actor import Router
from greenroom.actors.scheduler.actor import SchedulerActor
from greenroom.spec.block_layout import BlockLayout, LayerLayout
from greenroom.spec.options import BatchOptions, Deployment, RoutingOptions, ServedModel
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.topology import ActorSpec, EngineSpec, HostSpec, Topology
from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import (
    AskEngines,
    BlocksMoved,
    BlocksPulled,
    ControlSequence,
    Lost,
    MoveBlocks,
    Outputs,
    PullBlocks,
    StagingInfo,
    Step,
    Submit,
    WorkerReady,
)
from greenroom.workers.runner import Runner
from support.invented import BLOCK, PLAIN, InventedModel, cache_info, plain_run

LAYOUT = BlockLayout("rows", "float16", BLOCK, (LayerLayout(1, 16, 256),))
TOKEN_S = 0.001
POISON = 9999  # a worker dies of computing this token
COUNTS = (
    "computed_tokens",
    "transferred_tokens",
    "failed_transfers",
    "expired_leases",
    "replays",
    "disaggregated",
)


class InventedWorker:
    def __init__(self, cluster, name, options):
        self.cluster, self.name, self.staging = cluster, name, {}
        self.model = InventedModel(options, cluster.tails)
        self.runner = Runner(self.model, self.model, 1 + len(cluster.tails.lengths))

    def handle(self, message):
        cache, answer = self.model.cache, partial(self.cluster.send, f"{self.name}.worker", self.name)
        match message:
            case Step() if any(POISON in new.token_ids for new in message.admissions):
                self.cluster.kill(self.name)
            case Step():
                # Routing follows the time of steps, so here it must not be the machine's.
                rows = sum(count for _, _, count, _ in message.spans)
                answer(replace(self.runner.run(message), model_s=rows * TOKEN_S))
            case MoveBlocks(number, blocks, slots, to_cache):
                for block, slot in zip(blocks, slots, strict=True):
                    if to_cache:
                        cache |= {(block, offset): value for offset, value in enumerate(self.staging[slot])}
                    else:
                        self.staging[slot] = [cache[block, offset] for offset in range(BLOCK)]
                answer(BlocksMoved(number))
            case PullBlocks(number, lender, _, their_slots, slots):
                # Whatever is there by now, also if the lease is over or the lender is another process.
                theirs = self.cluster.actors.get(f"{lender}.worker")
                for their_slot, slot in zip(their_slots, slots, strict=True):
                    self.staging[slot] = theirs.staging.get(their_slot, "junk") if theirs else "junk"
                answer(BlocksPulled(number, self.cluster.rng.random() >= self.cluster.pull_failures))


class Cluster:
    """`engines` maps each one's name, which is also its scheduler's, to its role or its EngineSpec.

    The router's topology does not name the `joiners`, and the `absent` are not started.
    """

    def __init__(
        self,
        engines,
        seed=0,
        num_blocks=400,
        slots=16,
        routing=None,
        joiners=(),
        absent=(),
        tails=PLAIN,
        **batch,
    ):
        self.tails = tails
        self.rng, self.num_blocks, self.slots, self.pull_failures = (
            random.Random(seed),
            num_blocks,
            slots,
            0.0,
        )
        engines = {name: EngineSpec(e) if isinstance(e, str) else e for name, e in engines.items()}
        actors = {kind: ActorSpec(kind, "front") for kind in ("gateway", "tokenizer", "router")}
        for name in engines:
            actors[name] = ActorSpec("scheduler", name, engine=name)
            actors[f"{name}.worker"] = ActorSpec("worker", name, engine=name)
        topology = Topology({host: HostSpec() for host in ("front", *engines)}, actors, engines=engines)
        self.batch = BatchOptions(block_size=BLOCK, **batch)
        model = ServedModel(
            checkpoint=None, names=(), batch=self.batch, routing=RoutingOptions(**routing or {})
        )
        self.deployment = Deployment(topology=topology, models={"": model})
        self.engines, self.links, self.timers = list(engines), defaultdict(deque), []
        self.incarnations, self.views = itertools.count(), defaultdict(dict)
        self.alive = {"router": next(self.incarnations)}
        named = {name: actor for name, actor in actors.items() if actor.engine not in joiners}
        own_file = replace(self.deployment, topology=replace(topology, actors=named))
        self.actors = {"router": Router(self.runtime("router"), own_file)}
        self.submits, self.tokens, self.scored, self.cached, self.ends = {}, {}, {}, {}, {}
        self.counts, self.told, self.stats, self.deaths = Counter(), defaultdict(list), None, 0
        for name in engines:
            if name not in absent:
                self.start(name)
        self.run()

    def runtime(self, name):
        def post(message, delay_s=0):
            if delay_s:
                self.timers.append((name, message))
            else:
                self.links[name, name].append(message)

        return SimpleNamespace(name=name, send=partial(self.send, name), post=post, run_job=None, ready=None)

    def send(self, sender, to, message):
        if to in ("tokenizer", "gateway", "supervisor"):
            self.hear(to, message)
        elif sender.endswith(".worker") or to.endswith(".worker"):
            # A worker pulls beside its steps.
            self.links["side" if isinstance(message, PullBlocks) else sender, to].append(message)
        elif self.views[sender].get(to, -1) == self.alive.get(to):
            self.links[sender, to].append(message)

    def start(self, name, **cache):
        self.alive[name] = next(self.incarnations)
        self.actors[name] = SchedulerActor(self.runtime(name), self.deployment)
        self.actors[f"{name}.worker"] = InventedWorker(self, name, self.batch)
        ready = WorkerReady(
            cache_info(self.num_blocks, self.tails, **cache), StagingInfo("", name, self.slots, LAYOUT)
        )
        self.send(f"{name}.worker", name, ready)
        for other in self.alive.keys() - {name}:
            self.connect(name, other)

    def connect(self, one, other):
        for sender, to in ((one, other), (other, one)):
            self.links[sender, to].append((PeerUp(sender), self.alive[sender]))

    def kill(self, name):
        self.deaths += 1
        del self.alive[name], self.actors[name], self.actors[f"{name}.worker"]
        self.views.pop(name, None)
        self.timers = [timer for timer in self.timers if timer[0] != name]
        for (sender, to), queue in list(self.links.items()):
            if to in (name, f"{name}.worker"):
                del self.links[sender, to]
            elif sender == name:  # its last words may or may not have left
                while queue and not isinstance(queue[-1], tuple) and self.rng.random() < 0.5:
                    queue.pop()
        for other in self.alive:
            self.links[name, other].append((PeerDown(name), None))

    def deliver(self, but=()):
        """One message, on any link but to these actors. False if there is none."""
        if not (ready := [link for link, queue in self.links.items() if queue and link[1] not in but]):
            return False
        _, to = link = self.rng.choice(sorted(ready))
        if isinstance(message := self.links[link].popleft(), tuple):
            message, incarnation = message
            self.views[to][message.name] = -1 if incarnation is None else incarnation
        self.actors[to].handle(message)
        return True

    def run(self, until=lambda: False, but=()):
        for _ in range(100_000):
            if until() or not self.deliver(but):
                return
        raise AssertionError("the cluster never came to rest")

    def run_restarting(self):
        self.run()
        while not self.alive.keys() >= set(self.engines):
            self.restart_dead()

    def restart_dead(self):
        for name in self.engines:
            if name not in self.alive:
                self.start(name)
        self.run()

    def fire_timers(self, owner):
        for timer in [timer for timer in self.timers if timer[0] == owner]:
            self.timers.remove(timer)
            self.links[owner, owner].append(timer[1])

    def submit(self, prompt, max_tokens=4, priority=0, session=None, **sampling):
        id = len(self.submits)
        self.submits[id] = Submit(
            id, list(prompt), SamplingParams(**sampling), max_tokens, priority, session=session
        )
        self.tokens[id], self.scored[id] = [], []
        self.actors["router"].handle(self.submits[id])
        return id

    def control(self, id, action):
        self.actors["router"].handle(ControlSequence(id, action))

    def rows(self, engine=None, drain=False):
        self.actors["router"].handle(AskEngines(0, engine, drain))
        return {row.name: row for row in self.told["gateway"].pop().rows}

    def placed(self):
        return {name: row.placed for name, row in self.rows().items()}

    def hear(self, to, message):
        if isinstance(message, Outputs):
            self.stats = message.stats
            self.counts.update({name: getattr(message.stats, name) for name in COUNTS})
            for output in message.outputs:
                self.take(output.sequence_id, output)
        elif isinstance(message, Lost):
            assert message.sequence_id not in self.ends
            self.ends[message.sequence_id] = message.status
        else:
            self.told[to].append(message)

    def take(self, id, output):
        assert id not in self.ends and output.first_index == len(self.tokens[id])
        self.tokens[id] += output.token_ids
        self.scored[id] += [-score.logprob for score in (output.prompt_scores or []) + (output.scores or [])]
        if output.admitted:
            assert id not in self.cached
            self.cached[id] = output.admitted.cached_tokens
        if output.finish_reason:
            self.ends[id] = 200

    def assert_answered(self, ids):
        for id in ids:
            assert (self.ends.get(id), self.tokens[id]) == (200, plain_run(self.submits[id]))

    def assert_at_rest(self):
        stats = self.stats
        assert (stats.num_running, stats.num_waiting, stats.kv_usage, stats.num_leases) == (0, 0, 0, 0)
        for engine in self.actors["router"]._fleet:
            assert engine.is_idle and not engine.expected and not engine.backlog_tokens
