"""The scheduler actor, with messages in every order that a drafter on another host allows."""

import random
from types import SimpleNamespace

import pytest

from greenroom.actors.scheduler.actor import SchedulerActor
from greenroom.actors.topologies import find_topology
from greenroom.spec.options import Deployment, ServedModel
from greenroom.spec.sampling import SamplingParams
from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import (
    CacheInfo,
    ControlSequence,
    Draft,
    Drafts,
    Outputs,
    Propose,
    Step,
    StepResult,
    Submit,
    WorkerReady,
)

TOKEN = 7  # the only one that this model says


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_every_sequence_finishes_whenever_drafts_arrive(seed, steps_in_flight):
    rng, pending, tokens, depths = random.Random(seed), [], {}, set()

    def send(to, message):
        match message:
            case Step():
                pending.append(
                    StepResult(message.number, [TOKEN] * sum(s[3] for s in message.spans), {}, 0.01)
                )
                depths.add(sum(isinstance(each, StepResult) for each in pending))
            case Propose():
                guesses = [TOKEN, rng.choice([TOKEN, 0])]
                pending.append(
                    Drafts(
                        message.round, [Draft(s.sequence_id, guesses, [0.9, 0.8]) for s in message.streams]
                    )
                )
            case Outputs():
                for output in message.outputs:
                    tokens[output.sequence_id] += output.token_ids

    runtime = SimpleNamespace(
        name="scheduler",
        send=send,
        post=lambda message, delay_s=0: pending.append(message),
        run_job=None,
        ready=None,
    )
    actor = SchedulerActor(
        runtime,
        Deployment(topology=find_topology("split"), models={"": ServedModel(checkpoint=None, names=())}),
    )
    actor.handle(WorkerReady(CacheInfo(100, 16, "float16", 1600, b"", steps_in_flight=steps_in_flight)))
    actor.handle(PeerUp("drafter"))
    aborted = set()
    while pending or len(tokens) < 10:
        if len(tokens) < 10 and rng.random() < 0.1:
            tokens[id := len(tokens)] = []
            actor.handle(Submit(id, [1, 2, 3], SamplingParams(), 12))
        elif tokens and rng.random() < 0.03:
            aborted.add(id := rng.choice(list(tokens)))
            actor.handle(ControlSequence(id, "abort"))
        elif rng.random() < 0.02:
            actor.handle(PeerDown("drafter"))
            pending[:] = [message for message in pending if not isinstance(message, Drafts)]
            actor.handle(PeerUp("drafter"))
        elif pending:
            # Messages of one kind come from one sender, and so in order.
            kind = type(rng.choice(pending))
            actor.handle(pending.pop([type(each) for each in pending].index(kind)))
    assert max(depths) == steps_in_flight
    assert all(own == [TOKEN] * 12 for id, own in tokens.items() if id not in aborted)
