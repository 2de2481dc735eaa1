"""A drafter that knows the answers, and is right for as many tokens as a file tells it to be."""

import json
import os
from pathlib import Path

from greenroom.actors.drafter.actor import DrafterActor
from greenroom.actors.scheduler import speculation
from greenroom.actors.scheduler.budget import Choice
from greenroom.transport.messages import Draft, Drafts, Propose

SCRIPT = "GREENROOM_TEST_SCRIPT"  # names a JSON file: {"answers": [[token, ...], ...], "right": N}


class ScriptedDrafter(DrafterActor):
    """It shares its host with the scheduler, which is made to verify all that it offers."""

    def __init__(self, runtime, deployment):
        super().__init__(runtime, deployment)
        self._generated = {}
        speculation.choose = lambda cost, streams, drafts, *_: Choice(
            {draft.sequence_id: draft.token_ids for draft in drafts}, 2.0
        )

    def handle(self, message):
        if not isinstance(message, Propose):
            return super().handle(message)
        script, drafts = json.loads(Path(os.environ[SCRIPT]).read_text()), []
        for context in message.streams:
            tokens = self._generated.setdefault(context.sequence_id, [])
            tokens[:] = (tokens + context.token_ids)[-context.num_generated :]
            for answer in script["answers"]:
                if answer[: len(tokens)] == tokens:
                    # After a wrong guess come right ones, which must not count.
                    guesses = answer[len(tokens) :][: min(script["right"] + 3, context.most)]
                    guesses = [token ^ (index == script["right"]) for index, token in enumerate(guesses)]
                    drafts.append(Draft(context.sequence_id, guesses, [1.0] * len(guesses), "script"))
        return self.send("scheduler", Drafts(message.round, drafts))
