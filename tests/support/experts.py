"""The real balancer, expert workers and callers in one thread, with their messages in any order."""

import random
from collections import defaultdict, deque
from types import SimpleNamespace

from greenroom.actors.balancer.actor import Balancer, Overdue
from greenroom.actors.scheduler.scheduler import Scheduler
from greenroom.actors.topologies import find_topology
from greenroom.cli.parallel_flags import with_parallel_hosts
from greenroom.spec.options import BatchOptions, Deployment, ServedModel, WorkerOptions
from greenroom.spec.parallel import LAYOUT_KEYS, Share
from greenroom.spec.topology import SUPERVISOR
from greenroom.transport.actor import PeerDown
from greenroom.transport.messages import AskExperts, Drained, HostStatus, Roster
from greenroom.workers.experts.actor import ExpertWorker
from greenroom.workers.experts.bank import Bank
from greenroom.workers.experts.caller import Errand
from greenroom.workers.parallel.part import Part
from support.engine import Engine

BALANCER = "_.balancer"


class ExpertEngine(Engine):
    """`meanwhile()` is called between any two messages."""

    def __init__(self, checkpoint, size, most=None, seed=0, batch=None, **options):
        flags = SimpleNamespace(
            **dict.fromkeys(LAYOUT_KEYS), expert_parallel_size=size, max_expert_parallel_size=most
        )
        topology = with_parallel_hosts(find_topology("default"), "", flags)
        self.checkpoint, self.batch = checkpoint, batch or BatchOptions()
        worker = WorkerOptions(**{"kv_cache_bytes": 32 << 20, "threads": 1} | options)
        attention = WorkerOptions(
            **{"kv_cache_bytes": 32 << 20, "threads": 1, "share": Share(has_experts=False)} | options
        )
        model = ServedModel(checkpoint=checkpoint, names=(), batch=self.batch, worker=worker)
        self.deployment = Deployment(topology=topology, models={"": model}, workers={"worker": attention})
        self.rng, self.meanwhile = random.Random(seed), lambda: None
        self.links, self.timers, self.answers, self.most_errands = defaultdict(deque), [], [], 0
        self.drained = []
        self.experts = topology.serving("", "experts")
        self.stopped = {name for name in self.experts if topology.hosts[name].standby}

        part = Part(self._runtime("worker"), self.deployment)
        self.cache, self.runner = part.start(), part.runner
        self.scheduler, self.caller = Scheduler(self.batch, self.cache), part.experts
        self.actors = {"worker": self.caller, "gateway": SimpleNamespace(handle=self.answers.append)}
        for name in (BALANCER, *sorted(set(self.experts) - self.stopped)):
            self.start(name)
        self.settle()

    def _runtime(self, name):
        def send(to, message):
            if to in self.actors or to == SUPERVISOR:
                self.links[name, to].append(message)

        def run_job(job, reply_to=None):
            self.links[name, f"{name} jobs"].append((job, lambda result: send(reply_to or name, result)))

        def post(message, delay_s=0):
            self.timers.append((name, message))

        def send_from_job(to, errand):
            assert isinstance(errand, Errand)
            self.caller.handle(errand)
            self.most_errands = max(self.most_errands, len(self.caller._errands))
            errand.done.wait = lambda timeout: self.settle(errand.done.is_set) or errand.done.is_set()

        return SimpleNamespace(
            name=name, send=send, post=post, run_job=run_job, send_from_job=send_from_job, ready=list
        )

    def start(self, name):
        actor = self.actors[name] = (Balancer if name == BALANCER else ExpertWorker)(
            self._runtime(name), self.deployment
        )
        if name != BALANCER:
            actor.handle(Bank(self.checkpoint, self.deployment.worker_options(name)))
        self._publish()

    def kill(self, name):
        del self.actors[name]
        self.links = defaultdict(deque, {ends: own for ends, own in self.links.items() if name not in ends})
        self.timers = [timer for timer in self.timers if timer[0] != name]
        for actor in self._listeners():
            actor.handle(PeerDown(name))
        self._publish()

    def _listeners(self):
        return [actor for name, actor in self.actors.items() if name != "gateway"]

    def _publish(self):
        hosts = {}
        for name in (BALANCER, "worker", *self.experts):
            state = "running" if name in self.actors else "standby" if name in self.stopped else "restarting"
            hosts[name] = HostStatus(1, state, None, 0, "", {name: self.deployment.topology.actors[name]})
        for actor in self._listeners():
            actor.handle(Roster(hosts))

    def _set_hosts(self, order):
        for name in order.hosts:
            if order.running and name in self.stopped:
                self.stopped.remove(name)
                self.start(name)
            elif not order.running and name not in self.stopped:
                self.stopped.add(name)
                self.kill(name) if name in self.actors else self._publish()

    def deliver_one(self):
        if not (busy := [ends for ends, own in self.links.items() if own]):
            return False
        ends = self.rng.choice(busy)
        message, to = self.links[ends].popleft(), ends[1]
        if isinstance(message, Drained):
            self.drained.append(ends[0])
        elif to == SUPERVISOR:
            self._set_hosts(message)
        elif to.endswith(" jobs"):
            message[1](message[0]())
        else:
            self.actors[to].handle(message)
        return True

    def pass_time(self, long=False):
        """Workers report their loads. After a long time, those that are away are overdue."""
        due = [timer for timer in self.timers if long or not isinstance(timer[1], Overdue)]
        self.timers = [timer for timer in self.timers if timer not in due]
        for name, message in due:
            self.actors[name].handle(message)
        return bool(due)

    def settle(self, is_done=None):
        while not (is_done and is_done()):
            self.meanwhile()
            if not self.deliver_one() and not (is_done and self.pass_time(long=True)):
                return

    def ask(self, size=None):
        self.actors[BALANCER].handle(AskExperts("gateway", 0, size))

    def rows(self):
        self.settle()
        self.ask()
        self.settle()
        return self.answers[-1].rows
