"""A gateway's link to the recorder, whose peers are the test."""

import pytest

from greenroom.gateway.exchange import Exchanges
from greenroom.gateway.metrics import Metrics
from greenroom.gateway.models import Model
from greenroom.gateway.questions import Questions
from greenroom.gateway.records import recording as module
from greenroom.gateway.records.recording import Recording
from greenroom.spec.checkpoint import GenerationDefaults
from greenroom.spec.errors import RequestError
from greenroom.spec.keys import Tenant
from greenroom.spec.options import QueueLimits
from greenroom.spec.records import parse_record
from greenroom.spec.sampling import SamplingParams
from greenroom.spec.topology import ActorSpec
from greenroom.transport.actor import PeerDown, PeerUp
from greenroom.transport.messages import Generate, HostStatus, RecordKept, Roster, TextOptions, TextPrompt

REQUEST = Generate("cmpl-1", [TextPrompt("Hi")], 1, SamplingParams(), TextOptions(), 4, None)


class Rig:
    def __init__(self, recorder):
        self.kept, self.sent = [], []
        self.recording = Recording(
            recorder, Questions("gateway", None), lambda _, keep: self.kept.append(keep)
        )
        metrics = Metrics().of_model("m", True)
        self.model = Model(("m",), "generate", GenerationDefaults(), self.sent.append, metrics, refusal=None)
        self._exchanges = Exchanges(QueueLimits(), self.recording.around)

    def ask_and_leave(self):
        with self._exchanges.open(self.model, Tenant("ann"), REQUEST):
            pass


def test_requests_are_untouched_until_a_roster_shows_another_nodes_recorder():
    rig = Rig(None)
    rig.ask_and_leave()
    assert rig.sent[0] is REQUEST and not rig.kept and not rig.recording.is_on
    rig.recording.handle(
        Roster({"h": HostStatus(1, "running", 7, 0, "far", {"r": ActorSpec("recorder", "h")})})
    )
    rig.ask_and_leave()
    assert [parse_record(keep.line).outcome for keep in rig.kept] == ["aborted"]


def test_a_refusal_is_recorded():
    rig = Rig("r")
    rig.recording.handle(PeerUp("r"))
    rig.model.refusal = "Not now."
    with pytest.raises(RequestError):
        rig.ask_and_leave()
    assert parse_record(rig.kept[0].line).error == (503, "Not now.")


def test_records_wait_for_the_recorder_within_a_bound(monkeypatch, caplog):
    monkeypatch.setattr(module, "_MOST_UNKEPT_BYTES", 5000)
    rig = Rig("r")
    for _ in range(50):
        rig.ask_and_leave()
    assert not rig.kept and not rig.recording.is_flushing and caplog.text.count("Dropping records") == 1
    rig.recording.handle(PeerUp("r"))
    first, *rest = rig.kept
    assert rest and sum(len(keep.line) for keep in rig.kept) <= 5000 and rig.recording.is_flushing
    for message in (RecordKept(first.number), PeerDown("r"), PeerUp("r")):
        rig.recording.handle(message)
    assert rig.kept == [first, *rest, *rest]
