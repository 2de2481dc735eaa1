"""Every message that can cross between hosts.

    gateway --Generate--> tokenizer --Submit--> router --Submit--> scheduler --Step--> worker
    gateway <--Deltas---- tokenizer <-Outputs-- router <-Outputs-- scheduler <-StepResult--

A request is what a client asks for. It becomes one sequence for each prompt and choice.
"""

from greenroom.transport.messages.base import *
from greenroom.transport.messages.conducting import *
from greenroom.transport.messages.drafts import *
from greenroom.transport.messages.engine import *
from greenroom.transport.messages.experts import *
from greenroom.transport.messages.loans import *
from greenroom.transport.messages.ranks import *
from greenroom.transport.messages.records import *
from greenroom.transport.messages.replies import *
from greenroom.transport.messages.requests import *
from greenroom.transport.messages.rollouts import *
from greenroom.transport.messages.routing import *
from greenroom.transport.messages.supervision import *
from greenroom.transport.messages.tiers import *
from greenroom.transport.messages.tools import *

WIRE_MESSAGES = tuple(Message.__subclasses__())
