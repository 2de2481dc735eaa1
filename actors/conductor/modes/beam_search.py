"""Step-level beam search: each beam's next step is sampled several times, and the likeliest beams go on.

Beams are sent as token ids, not as text to tokenise again, so each is a cached prefix of its successors.
"""

import codecs
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from greenroom.actors.conductor.job import Job
from greenroom.actors.conductor.modes.common import refuse
from greenroom.actors.conductor.team import Call, Team
from greenroom.spec.collaborations import BeamSearch
from greenroom.transport.messages import LEFT_OUT, Delta, FinishReason, Generate, Prompt, TokenPrompt


def check(job: Job, spec: BeamSearch) -> None:
    """Each step is a request of its own, so whatever must follow a whole answer is refused."""
    request, sampling = job.request, job.request.sampling
    refuse(
        spec,
        n=request.n > 1,
        stop=bool(request.text.stop),
        logprobs=sampling.logprobs is not None,
        presence_penalty=sampling.presence_penalty != 0,
        frequency_penalty=sampling.frequency_penalty != 0,
        **({request.constraint.field: True} if request.constraint else {}),
    )


@dataclass(frozen=True)
class Beam:
    token_ids: tuple[int, ...] = ()
    text: bytes = b""  # a step may end inside a character
    logprob: float = 0.0
    finish: FinishReason | None = None

    @property
    def score(self) -> float:
        return self.logprob / max(1, len(self.token_ids))

    def grown(self, step: list[Delta], step_tokens: int, most_tokens: int) -> "Beam":
        scored = [token for delta in step for token in delta.logprobs or ()]
        token_ids = (*self.token_ids, *(token.id for token in scored))
        pieces, finish = [token.piece for token in scored], step[-1].finish_reason
        if finish == "stop" and not isinstance(step[-1].stop_reason, str):
            pieces.pop()  # the token that ends an answer
        elif len(token_ids) >= most_tokens or (finish == "length" and len(scored) < step_tokens):
            finish = "length"  # of the answer, or of the context
        else:
            finish = None
        shown = "".join(delta.text for delta in step)
        cut = [pieces.pop()] if isinstance(step[-1].stop_reason, str) else []  # `shown` may end inside it
        text = self.text + b"".join([*(piece for piece in pieces if _is_shown(piece, shown)), *cut])
        if not self.token_ids and not shown.startswith(" "):
            text = text.removeprefix(b" ")  # as some tokenizers do at the start of a text
        return Beam(token_ids, text, self.logprob + sum(token.logprob or 0.0 for token in scored), finish)


def _is_shown(piece: bytes, text: str) -> bool:
    """Not if the tokenizer left it out of the text, as a special token."""
    return piece.decode(errors="ignore").strip() in text


async def run(team: Team, spec: BeamSearch) -> None:
    beams, prompt_ids, told = [Beam()], None, 0
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    temperature = team.request.sampling.temperature
    temperature = spec.temperature if temperature == LEFT_OUT else temperature
    samples, answered = spec.samples if temperature else 1, None
    while (live := [beam for beam in beams if not beam.finish]) and team.calls_left:
        room = team.answer_tokens - max(len(beam.token_ids) for beam in live)
        if (step_tokens := min(spec.step_tokens, room, team.tokens_left // (len(live) * samples))) < 1:
            break
        request = _step(team, spec, prompt_ids, live, samples, temperature, step_tokens)
        call = await team.ask(spec.model, "step", request)
        if call.error:
            if answered and call.error.param == "prompt":  # a step ended just as the context did
                break
            raise call.error
        assert call.prompt is not None
        answered, prompt_ids = call, prompt_ids or call.prompt.token_ids
        grown = [
            live[index // samples].grown(step, step_tokens, team.answer_tokens)
            for index, step in _by_answer(call)
        ]
        rivals = {beam.token_ids: beam for beam in (*beams, *grown) if beam not in live}  # each only once
        beams = sorted(rivals.values(), key=lambda beam: -beam.score)[: spec.width]
        # Whichever beam wins begins with what all have in common, so that can be told now.
        columns = zip(*(beam.text[told:] for beam in beams), strict=False)
        agreed = bytes(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
        text, told = decode(agreed), told + len(agreed)
        await team.give([Delta("", 0, text, [])], call)
    assert answered is not None, "the topology's check leaves room for a first step"
    best = next((beam for beam in beams if beam.finish == "stop"), beams[0])
    team.remark["score"] = round(best.score, 4)
    text = decode(best.text[told:], True)
    await team.give([Delta("", 0, text, list(best.token_ids), best.finish or "length")], answered)


def _step(
    team: Team,
    spec: BeamSearch,
    prompt_ids: list[int] | None,
    live: list[Beam],
    samples: int,
    temperature: float,
    step_tokens: int,
) -> Generate:
    """One request for all beams. The first has the client's prompt, and brings back its tokens."""
    request = team.candidate(step_tokens)
    text = replace(
        request.text,
        stop=(spec.step_separator,),
        include_stop_str_in_output=True,
        return_token_ids=prompt_ids is None,
    )
    prompts: list[Prompt] = request.prompts
    if prompt_ids is not None:
        prompts = [TokenPrompt([*prompt_ids, *beam.token_ids]) for beam in live]
        text = replace(text, truncate_prompt_tokens=None)
    sampling = replace(request.sampling, seed=team.next_seed(), temperature=temperature, logprobs=0)
    return replace(request, prompts=prompts, n=samples, sampling=sampling, text=text)


def _by_answer(call: Call) -> list[tuple[int, list[Delta]]]:
    answers: dict[int, list[Delta]] = {}
    for delta in call.deltas:
        answers.setdefault(delta.index, []).append(delta)
    return sorted(answers.items())
