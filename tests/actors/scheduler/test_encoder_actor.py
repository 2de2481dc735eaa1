"""An encoder's scheduler, with a worker that gives each sequence's first token as its vector."""

from types import SimpleNamespace

from greenroom.actors.scheduler.encoder_actor import EncoderSchedulerActor
from greenroom.actors.topologies import find_topology
from greenroom.spec.options import BatchOptions, Deployment, ServedModel
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import (
    CacheInfo,
    ControlSequence,
    EncodeResult,
    EncodeStep,
    Outputs,
    Submit,
    WorkerReady,
)

LIMITS = CacheInfo(0, 16, "none", 100, b"")


class Rig:
    def __init__(self, **batch):
        self.mailbox, self.steps, self.reports = [], [], []
        runtime = SimpleNamespace(
            name="scheduler", send=self.send, post=self.mailbox.append, run_job=None, ready=None
        )
        model = ServedModel(checkpoint=None, names=(), batch=BatchOptions(**batch))
        deployment = Deployment(topology=find_topology("split"), models={"": model})
        self.handle = EncoderSchedulerActor(runtime, deployment).handle
        self.handle(WorkerReady(LIMITS))

    def send(self, to, message):
        if isinstance(message, EncodeStep):
            assert not any(isinstance(each, EncodeResult) for each in self.mailbox), "two steps in flight"
            self.steps.append([tokens[0] for tokens, _ in message.sequences])
            self.mailbox.append(EncodeResult([bytes([id]) for id in self.steps[-1]], 0.5))
        else:
            self.reports.append(message)

    def submit(self, id, length, priority=0):
        self.handle(Submit(id, [id] * length, SamplingParams(), 0, priority))

    def turn(self):
        self.handle(self.mailbox.pop(0))

    def settle(self):
        while self.mailbox:
            self.turn()
        return self.steps


def test_steps_fill_in_order_and_a_long_sequence_goes_alone():
    rig = Rig(max_num_batched_tokens=10, max_num_seqs=3)
    for id, length in enumerate([4, 6, 3, 50, 1, 1, 1, 1]):
        rig.submit(id, length)
    assert rig.settle() == [[0, 1], [2], [3], [4, 5, 6], [7]]
    reports = [report for report in rig.reports if isinstance(report, Outputs)]
    outputs = [output for report in reports for output in report.outputs]
    assert [(o.sequence_id, o.vector, o.finish_reason) for o in outputs] == [
        (id, bytes([id]), "stop") for id in range(8)
    ]
    assert all(output.admitted for output in outputs)
    assert [(r.stats.num_running, r.stats.num_waiting) for r in (reports[0], reports[-1])] == [(2, 6), (0, 0)]
    assert sum(report.stats.steps for report in reports) == 5


def test_a_lower_priority_number_overtakes():
    rig = Rig(max_num_seqs=1)
    for id in range(3):
        rig.submit(id, 1)
    rig.turn()
    rig.submit(3, 1, priority=-1)
    assert rig.settle() == [[0], [3], [1], [2]]


def test_aborted_and_held_sequences_do_not_run():
    rig = Rig()
    for id in range(5):
        rig.submit(id, 1)
    for id, action in [(0, "hold"), (0, "resume"), (1, "abort"), (2, "hold"), (3, "hold"), (3, "abort")]:
        rig.handle(ControlSequence(id, action))
    assert rig.settle() == [[0, 4]]
    for id in range(5):
        rig.handle(ControlSequence(id, "resume"))
    assert rig.settle() == [[0, 4], [2]]


def test_a_new_router_starts_with_an_empty_queue():
    rig = Rig(max_num_seqs=1)
    for id in range(3):
        rig.submit(id, 1)
    rig.turn()
    rig.handle(PeerDown("router"))
    rig.handle(PeerUp("router"))
    assert rig.reports[-1].cache == LIMITS
    rig.submit(3, 1)
    assert rig.settle() == [[0], [3]]
