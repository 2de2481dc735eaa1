"""The tokenizer actor: makes sequences of a request, and text of their tokens."""

import dataclasses
import itertools
import logging
import secrets
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from greenroom.actors.tokenizer.encoder import Encoded, Encoder, request_grammar
from greenroom.actors.tokenizer.fingerprint import Fingerprinter
from greenroom.actors.tokenizer.grammar.answer import Grammar
from greenroom.actors.tokenizer.stream import TextStream
from greenroom.spec.errors import RequestError
from greenroom.spec.options import Deployment
from greenroom.spec.vocabulary import load_vocabulary
from greenroom.transport.actor import Actor, PeerDown, PeerUp, Runtime
from greenroom.transport.messages import (
    Accepted,
    Action,
    Attach,
    Availability,
    CacheInfo,
    ControlRequest,
    ControlSequence,
    Deltas,
    EncodedPrompt,
    EndSession,
    Failed,
    Generate,
    Lost,
    ModelStatus,
    Outputs,
    Submit,
    TextOptions,
)
from greenroom.transport.tracing import record_span

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    request: Generate
    result: list[Encoded] | Failed
    grammar: Grammar | None = None


@dataclass
class OpenRequest:
    sequence_ids: set[int] = field(default_factory=set)  # the unfinished ones
    grammar: Grammar | None = None


def _failed(request_id: str, error: RequestError) -> Failed:
    return Failed(request_id, error.status, error.message, error.param)


class TokenizerActor(Actor):
    def __init__(self, runtime: Runtime, deployment: Deployment) -> None:
        super().__init__(runtime)
        self._gateway = deployment.topology.gateway_of(runtime.name)
        self._signature = "" if self._gateway == deployment.topology.gateway else runtime.name
        self._router = deployment.topology.peer(runtime.name, "router")
        self._model = deployment.topology.actors[runtime.name].model
        model = deployment.models[self._model]
        self._vocabulary = load_vocabulary(Path(model.checkpoint.path))
        self._chat_template = model.chat.template or self._vocabulary.chat_template
        self._encoder = Encoder(self._vocabulary, model.checkpoint, model.chat)
        self._fingerprinter = Fingerprinter(self._chat_template)
        self._caches_prefixes = model.batch.enable_prefix_caching
        self._availability = Availability(None)
        self._sequence_ids = itertools.count(secrets.randbits(62))
        self._requests: dict[str, OpenRequest] = {}
        # Held until a first output shows that the grammar compiled, so that no stream starts and then fails.
        self._unsent: dict[str, Accepted] = {}
        self._streams: dict[int, TextStream] = {}

    def handle(self, message: object) -> None:
        match message:
            case Outputs():
                self._decode(message)
            case Generate() if cache := self._availability.cache:  # otherwise the gateway is about to fail it
                self._requests[message.request_id] = OpenRequest()
                self.run_job(partial(self._prepare, message, cache))
            case Prepared(request, result, grammar) if request.request_id in self._requests:
                self._submit(request, result, grammar)
            case ControlRequest() if message.request_id in self._requests:
                self._control(message.request_id, message.action)
            case Lost(sequence_id, status, text) if stream := self._streams.get(sequence_id):
                self._control(stream.request_id, "abort")
                self.send(self._gateway, Failed(stream.request_id, status, text))
            case EndSession():
                self.send(self._router, message)
            case Availability():
                self._announce(message)
            case PeerUp(self._router) if self._signature:
                self.send(self._router, Attach(self._signature))
            case PeerDown(self._router):
                self._announce(Availability(None))
            case PeerUp(self._gateway):
                self._announce(self._availability)
            case PeerDown(self._gateway):
                self._abort_all()

    def _announce(self, now: Availability) -> None:
        self._availability = now
        if now.cache is None:
            self._abort_all()
        named_tokens = self._vocabulary.named_tokens
        status = ModelStatus(
            self._model, now.cache, named_tokens, self._chat_template, now.has_engine, now.edition
        )
        self.send(self._gateway, status)

    def _prepare(self, request: Generate, cache: CacheInfo) -> Prepared:
        """A job, so that a long prompt holds up no stream."""
        began = time.monotonic()
        try:
            prompts = self._encoder.encode(request, cache.max_model_len)
            grammar = request_grammar(request, prompts)
            if request.outline and self._caches_prefixes and len(prompts) == 1:
                fingerprint = self._fingerprinter.fingerprint(request, prompts[0].token_ids, cache.block_size)
                prompts = [dataclasses.replace(prompts[0], fingerprint=fingerprint)]
        except RequestError as error:
            return Prepared(request, _failed(request.request_id, error))
        except Exception:
            log.exception("Could not encode request %s", request.request_id)
            return Prepared(request, Failed(request.request_id, 500, "The prompt could not be encoded."))
        record_span("tokenizer.encode", request.trace, began, tokens=sum(len(p.token_ids) for p in prompts))
        return Prepared(request, prompts, grammar)

    def _submit(self, request: Generate, prompts: list[Encoded] | Failed, grammar: Grammar | None) -> None:
        request_id, eos_ids = request.request_id, self._encoder.eos_token_ids
        if isinstance(prompts, Failed):
            del self._requests[request_id]
            self.send(self._gateway, prompts)
            return
        accepted = Accepted(request_id, [self._describe(prompt, request.text) for prompt in prompts])
        if grammar:
            self._requests[request_id].grammar, self._unsent[request_id] = grammar, accepted
        else:
            self.send(self._gateway, accepted)
        if request.n == 0:
            del self._requests[request_id]
        for index, (prompt, choice) in enumerate(itertools.product(prompts, range(request.n))):
            id = next(self._sequence_ids)
            self._requests[request_id].sequence_ids.add(id)
            self._streams[id] = TextStream(self._vocabulary, eos_ids, request_id, index, prompt, request.text)
            sampling = replace(prompt.sampling, choice=choice)
            self.send(
                self._router,
                Submit(
                    id,
                    prompt.token_ids,
                    sampling,
                    0 if request.prewarm else prompt.max_tokens,
                    request.priority,
                    request.scope,
                    grammar=grammar.source if grammar else None,
                    second_segment=prompt.second_segment,
                    trace=request.trace,
                    session=request.session,
                    tokenizer=self._signature,
                ),
            )

    def _describe(self, prompt: Encoded, asked: TextOptions) -> EncodedPrompt:
        ids = prompt.token_ids
        spellings = self._vocabulary.spellings(ids) if asked.return_token_strs else None
        told = ids if asked.return_token_ids else None
        return EncodedPrompt(len(ids), told, prompt.text, spellings, prompt.fingerprint)

    def _decode(self, message: Outputs) -> None:
        deltas, failures = [], []
        for output in message.outputs:
            if stream := self._streams.get(output.sequence_id):
                if output.error is not None:
                    failures.append(self._fail(stream.request_id, output.sequence_id, output.error))
                    continue
                if self._unsent and (accepted := self._unsent.pop(stream.request_id, None)):
                    self.send(self._gateway, accepted)
                deltas.append(delta := stream.advance(output))
                if delta.finish_reason:
                    if not output.finish_reason:  # a stop string, which the engine knows nothing of
                        self.send(self._router, ControlSequence(output.sequence_id, "abort"))
                    self._finish(stream.request_id, output.sequence_id)
        self.send(self._gateway, Deltas(self._model, deltas, message.stats))
        for failure in failures:  # after the deltas, since nothing of a request may follow its end
            self.send(self._gateway, failure)

    def _fail(self, request_id: str, sequence_id: int, error: str) -> Failed:
        """The sequence has ended already, and the request's others are aborted."""
        request = self._requests[request_id]
        assert request.grammar is not None
        del self._streams[sequence_id]
        request.sequence_ids.remove(sequence_id)
        self._control(request_id, "abort")
        return _failed(request_id, request.grammar.failure(error))

    def _finish(self, request_id: str, sequence_id: int) -> None:
        del self._streams[sequence_id]
        unfinished = self._requests[request_id].sequence_ids
        unfinished.remove(sequence_id)
        if not unfinished:
            del self._requests[request_id]

    def _control(self, request_id: str, action: Action) -> None:
        for sequence_id in self._requests[request_id].sequence_ids:
            self.send(self._router, ControlSequence(sequence_id, action))
        if action == "abort":
            self._unsent.pop(request_id, None)
            for sequence_id in self._requests.pop(request_id).sequence_ids:
                del self._streams[sequence_id]

    def _abort_all(self) -> None:
        for request_id in list(self._requests):
            self._control(request_id, "abort")
