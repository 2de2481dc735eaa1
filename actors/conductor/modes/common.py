"""Refusals and wording that the modes share."""

from collections.abc import Iterable

from greenroom.actors.conductor.job import Job
from greenroom.actors.conductor.team import Call
from greenroom.spec.collaborations import Collaboration
from greenroom.spec.errors import RequestError


def refuse(spec: Collaboration, **is_used: bool) -> None:
    """By the request's field."""
    if field := next((field for field, used in is_used.items() if used), None):
        mode = spec.__struct_config__.tag
        raise RequestError(f"This model is a {mode} collaboration, and cannot honour this `{field}`.", field)


def check_drafting(job: Job, spec: Collaboration) -> None:
    """Drafts are shown to later calls as more of the user's last message."""
    refuse(spec, n=job.request.n > 1)
    if not job.conversation.awaits_answer:
        raise RequestError(
            f"This model is a {spec.__struct_config__.tag} collaboration, "
            "and needs a chat that ends with the user's message.",
            "messages" if job.conversation.is_chat else "prompt",
        )


def listed(sections: Iterable[tuple[str, str]]) -> str:
    return "\n\n".join(f"### {title}\n{text.strip()}" for title, text in sections)


def numbered(calls: Iterable[Call]) -> str:
    """Those that did not fail. Models' names are left out, lest they sway the reader."""
    texts = (call.text for call in calls if not call.error)
    return listed((f"Draft {number}", text) for number, text in enumerate(texts, 1))
