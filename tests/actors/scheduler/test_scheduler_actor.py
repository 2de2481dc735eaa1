"""The scheduler actor, with messages in every order that its sources of drafts allow."""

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
    DrafterReady,
    Drafts,
    Outputs,
    Propose,
    ProposeFromHead,
    Step,
    StepResult,
    Submit,
    WorkerReady,
)

TOKEN = 7  # the only one that this model says


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize(("steps_in_flight", "stages"), [(1, 1), (2, 1), (2, 2)])
def test_every_sequence_finishes_whenever_drafts_arrive(seed, steps_in_flight, stages):
    rng, pending, tokens, depths = random.Random(seed), [], {}, set()
    has_model, head_guesses = seed % 3 == 1, 4 * (seed % 3 == 2 and stages == 1)

    def steps_pending():
        return sum(isinstance(each, StepResult) for each in pending)

    def drafts(request, guesser):
        guesses = [TOKEN, rng.choice([TOKEN, 0])]
        own = [Draft(s.sequence_id, guesses, [0.9, rng.uniform(0, 0.9)], guesser) for s in request.streams]
        return Drafts(request.round, own, is_from_head=guesser == "head")

    def send(to, message):
        match message:
            case Step():
                pending.append(
                    StepResult(message.number, [TOKEN] * sum(s[3] for s in message.spans), {}, 0.01)
                )
                depths.add(steps_pending())
            case Propose():
                assert stages > 1 or not (has_model and steps_pending())
                pending.append(drafts(message, "suffix"))
            case ProposeFromHead():
                assert not steps_pending()
                pending.append(drafts(message, "head"))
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
    head = {"head_guesses": head_guesses, "head_positions": head_guesses}
    cache = CacheInfo(100, 16, "float16", 1600, b"", steps_in_flight=steps_in_flight, stages=stages, **head)
    actor.handle(WorkerReady(cache))
    actor.handle(PeerUp("drafter"))
    actor.handle(DrafterReady(has_model))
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
            pending[:] = [each for each in pending if not isinstance(each, Drafts) or each.is_from_head]
            actor.handle(PeerUp("drafter"))
            actor.handle(DrafterReady(has_model))
        elif pending:
            # Messages of one kind come from one sender, and so in order.
            kind = type(rng.choice(pending))
            actor.handle(pending.pop([type(each) for each in pending].index(kind)))
    assert max(depths) == steps_in_flight
    assert all(own == [TOKEN] * 12 for id, own in tokens.items() if id not in aborted)
