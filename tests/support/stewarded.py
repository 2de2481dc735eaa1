"""A `Cluster` with the real steward, on real files, under an invented supervisor."""

import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
from msgspec.structs import replace

from greenroom.actors.launches import Launches
from greenroom.actors.router.actor import Router
from greenroom.actors.run_folder import DEPLOYMENT_FILE
from greenroom.actors.steward.actor import Steward
from greenroom.spec.checkpoint import read_checkpoint
from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment, WorkerOptions
from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import (
    AdaptersHeld,
    AskSteward,
    HoldAdapters,
    HostStatus,
    Relaunch,
    Roster,
    StartFailed,
    Step,
)
from support.cluster import Cluster

STEWARD = "_.steward"
MOST_ADAPTERS = 2
_SHORT_S = 1.0  # longer timers are deadlines, which no run should need


def mark_of(folder):
    """Which invented weights a checkpoint stands for. Negative ones cannot be loaded."""
    path = Path(folder) / "config.json"  # which is gone if a new steward has swept it away
    return json.loads(path.read_text())["mark"] if path.exists() else -1


def _seeded(admission):
    """The invented model's KV depends on the seed, so it notices a block of another adapter."""
    seed = int(admission.adapter[:4] or "0", 16)
    return replace(admission, adapter="", sampling=replace(admission.sampling, seed=seed))


class AdaptedWorker:
    """Dies of a step whose adapter it does not hold, as the real one does."""

    def __init__(self, worker):
        self.worker, self.staging, self.held, self.adapter_of = worker, worker.staging, set(), {}

    def handle(self, message):
        worker = self.worker
        if isinstance(message, HoldAdapters):
            assert len(message.folders) <= MOST_ADAPTERS
            self.held, name = set(message.folders), f"{worker.name}.worker"
            worker.cluster.send(name, worker.name, AdaptersHeld(name, message.number, list(self.held)))
        elif isinstance(message, Step):
            self.adapter_of |= {new.slot: new.adapter for new in message.admissions}
            assert {self.adapter_of[span[0]] for span in message.spans} <= {"", *self.held}
            worker.handle(replace(message, admissions=list(map(_seeded, message.admissions))))
        else:
            worker.handle(message)


class Stewarded(Cluster):
    def __init__(self, engines, checkpoint, folder, seed, **options):
        super().__init__(engines, seed, absent=engines, **options)
        worker = WorkerOptions(enable_lora=True, max_loras=MOST_ADAPTERS)
        model = replace(
            self.deployment.models[""], checkpoint=read_checkpoint(checkpoint), names=("m",), worker=worker
        )
        topology = self.deployment.topology.with_steward("", receives=False)
        self.launches = Launches(Deployment(topology=topology, models={"": model}), folder)
        self.folder, self.is_asleep, self.spans = folder, False, {}
        self.asked, self.answers, self.edition = [], {}, None
        self.actors["supervisor"] = SimpleNamespace(handle=self.supervise)
        self.actors["jobs"] = SimpleNamespace(handle=self.do_job)
        self.start_front()
        self.restart_dead()

    def read_deployment(self):
        self.deployment = msgspec.msgpack.decode(
            (self.folder / DEPLOYMENT_FILE).read_bytes(), type=Deployment
        )
        return self.deployment

    def start_front(self):
        def post(message, delay_s):
            if delay_s < _SHORT_S:
                self.links["timers", STEWARD].append(message)

        runtime = self.runtime(STEWARD)
        runtime.post, runtime.ready = post, lambda: None
        runtime.run_side_job = lambda job: self.links[STEWARD, "jobs"].append(job)
        self.alive["router"] = next(self.incarnations)
        self.actors["router"] = Router(self.runtime("router"), self.read_deployment())
        self.actors[STEWARD] = steward = Steward(runtime, self.deployment)
        next(steward.start().__await__(), None)
        steward.handle(PeerUp("router"))
        for other in self.alive.keys() - {"router"}:
            self.connect("router", other)
        self.publish_roster()

    def crash_front(self):
        """Its sequences and open orders end with it. An order to the supervisor may yet arrive."""
        dead = self.actors[STEWARD].runtime
        dead.send = dead.run_side_job = lambda *_: None  # or its procedures would act as they are collected
        for sender, to in list(self.links):
            if to in ("router", STEWARD, "jobs"):
                del self.links[sender, to]
        while self.links[STEWARD, "supervisor"] and self.rng.random() < 0.5:
            self.links[STEWARD, "supervisor"].pop()
        self.views.pop("router", None)
        for other in self.alive.keys() - {"router"}:
            self.links["router", other].append((PeerDown("router"), None))
        self.ends = dict.fromkeys(self.submits, 503) | self.ends
        self.answers = dict.fromkeys(range(len(self.asked))) | self.answers
        self.edition = None
        self.start_front()

    def do_job(self, job):
        if (result := job()) is not None:
            self.links["jobs", STEWARD].append(result)

    def supervise(self, order):
        try:
            hosts = isinstance(order, Relaunch) and self.launches.apply(order)
        except SetupError as error:  # its sender is dead, and the next steward has swept the folder away
            self.links["supervisor", STEWARD].append(StartFailed(order.generation, self.engines, str(error)))
            return
        if hosts:
            self.is_asleep = order.is_asleep
            for name in self.alive.keys() & self.engines:
                self.kill(name)
            self.publish_roster()

    def start(self, name):
        if self.is_asleep:
            return
        mark = mark_of(self.read_deployment().models[""].checkpoint.path)
        if mark < 0:
            self.tell_of_failure(name)
            return
        super().start(name, model_key=b"%d" % mark, weights_key=b"%d" % mark)
        worker = self.actors[f"{name}.worker"]
        worker.model.weights, self.actors[f"{name}.worker"] = mark, AdaptedWorker(worker)
        self.publish_roster()

    def crash(self, name):
        self.kill(name)
        self.publish_roster()
        self.tell_of_failure(name)

    def tell_of_failure(self, name):
        if launch := self.launches.of_host(name):
            self.links["supervisor", STEWARD].append(StartFailed(launch.generation, [name], "It died."))

    def publish_roster(self):
        absent = "asleep" if self.is_asleep else "starting"
        hosts = {n: HostStatus(0, "running" if n in self.alive else absent, None, 0) for n in self.engines}
        self.links["supervisor", STEWARD].append(Roster(hosts))

    def send(self, sender, to, message):
        if STEWARD in (sender, to) and to != "gateway":
            self.links[sender, to].append(message)
        else:
            super().send(sender, to, message)

    def ask(self, order):
        self.asked.append(order)
        self.links["gateway", STEWARD].append(AskSteward("gateway", number := len(self.asked) - 1, order))
        return number

    def hear(self, to, message):
        if to == "gateway":
            assert message.number not in self.answers
            self.answers[message.number] = message
        elif hasattr(message, "edition"):
            self.edition = message.edition if message.cache else None
        else:
            super().hear(to, message)

    def take(self, id, output):
        if output.placed:
            self.spans.setdefault(id, {})[output.first_index] = output.placed[-1].weight_version
        super().take(id, output)

    def settle(self):
        for _ in range(50):
            self.restart_dead()
            if len(self.answers) == len(self.asked) and (
                self.is_asleep or self.alive.keys() >= set(self.engines)
            ):
                return
        raise AssertionError("an order was never answered")
