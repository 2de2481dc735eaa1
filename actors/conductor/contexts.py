"""Whether a request fits a served model's context."""

from msgspec.structs import replace

from greenroom.actors.conductor.job import Job
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import ChatPrompt, Progress, Prompt, TextPrompt

_TEMPLATE_TOKENS = 512  # more than a chat template adds of its own


def _most_tokens(prompt: Prompt) -> int:
    """A token is at least a byte."""
    if isinstance(prompt, TextPrompt):
        return len(prompt.text.encode()) + _TEMPLATE_TOKENS
    assert isinstance(prompt, ChatPrompt)
    return len(prompt.variables) + len(prompt.tools.definitions if prompt.tools else b"") + _TEMPLATE_TOKENS


async def fits(job: Job, model: str, attempt: int) -> bool:
    """Its tokenizer counts the prompt, unless that is plainly short. What is not known is taken to fit."""
    request, context = job.request, job.order.contexts.get(model)
    if context is None or request.text.truncate_prompt_tokens is not None:
        return True
    room = context - max(request.sampling.min_tokens, 1 if request.max_tokens is None else request.max_tokens)
    if _most_tokens(request.prompts[0]) <= room:
        return True
    counts = []

    async def keep(progress: Progress) -> None:
        counts.append(progress.usage.prompt_tokens)

    counting = replace(request, request_id=f"{request.request_id}.count{attempt}", n=0, outline=None)
    try:
        await job.call(model, counting, "count", keep)
    except RequestError as error:  # it is too long even to count, or else the model is down
        return error.status != 400
    return counts[0] <= room
