"""Between a gateway and the conductor, for a request to a virtual model.

    gateway --Conduct--> conductor --HandOver--> gateway, which serves it as if that model had been named
    gateway --Conduct--> conductor --Subcall---> gateway
    gateway <-Progress-- conductor <-Progress--- gateway

A request and a subcall alike end with their last choice or with `Failed`, and obey `ControlRequest`.
"""

from greenroom.transport.messages.base import Message, Record
from greenroom.transport.messages.replies import Delta, EncodedPrompt
from greenroom.transport.messages.requests import Generate

# A virtual model's default for each field whose default depends on the model. No client may send it.
LEFT_OUT = 2**31


class Conduct(Message, frozen=True):
    gateway: str
    model: str
    request: Generate
    versions: dict[str, str]  # by served name. One changes whenever that model's answers may
    contexts: dict[str, int] = {}  # in tokens, by served name, of those that have been up


class HandOver(Message, frozen=True):
    request_id: str
    model: str
    remarks: bytes  # a JSON object


class Subcall(Message, frozen=True):
    parent_id: str | None  # of the request that it is for, and whose tenant it has
    model: str
    request: Generate
    role: str  # what it is for, in a word or two


class Usage(Record, frozen=True):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


class Progress(Message, frozen=True):
    request_id: str
    deltas: list[Delta]
    usage: Usage  # so far
    prompts: list[EncodedPrompt] | None = None  # in the first, which accepts the request
    remarks: bytes | None = None  # a JSON object, in the first and the last
    is_last: bool = False
    version: str = ""  # of a subcall's model, in the last
