"""Speculation that does not depend on how quick the machine is, or on when it stalls."""

import logging
import time
from functools import partial

import psutil
from msgspec.structs import replace

from greenroom.actors.scheduler.actor import SchedulerActor
from greenroom.actors.scheduler.speculation import DraftDeadline
from greenroom.transport.messages import DrafterReady, Roster, Step, StepResult
from greenroom.workers.actor import Worker

log = logging.getLogger("greenroom.tests")

HEARD = "The scheduler has heard from its drafter."  # which a healthy server's may be yet to do
_CLAIMED_STEP_S = 1e5
_POLL_S = 0.02
_PAUSE_S = 0.005


class SteadyScheduler(SchedulerActor):
    """It takes its model for a huge one that is bound by memory, so any drafting repays its time.

    Only a drafter that is frozen or dead misses a deadline.
    """

    def __init__(self, runtime, deployment):
        post = runtime.post
        runtime.post = lambda message, delay_s=0.0: post(
            message, min(delay_s, _POLL_S) if isinstance(message, DraftDeadline) else delay_s
        )
        super().__init__(runtime, deployment)
        self._drafter_pid = None

    def handle(self, message):
        match message:
            case StepResult():
                message = replace(message, model_s=_CLAIMED_STEP_S)
            case Roster():
                pids = (host.pid for host in message.hosts.values() if self._drafter in host.actors)
                self._drafter_pid = next(pids, None)
            case DrafterReady():
                log.warning(HEARD)
            case DraftDeadline(number) if self._is_still_drafting(number):
                return self.runtime.post(message, _POLL_S)
        return super().handle(message)

    def _is_still_drafting(self, number):
        speculation = self._speculation
        if not (speculation.number == number and speculation.is_waiting and speculation.drafter):
            return False
        try:
            return psutil.Process(self._drafter_pid).status() != psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return False


class PausingWorker(Worker):
    """Its steps leave a drafter time to work ahead."""

    def handle(self, message):
        if isinstance(message, Step):
            self.run_job(partial(time.sleep, _PAUSE_S))
        super().handle(message)


def wait_drafter(server, times=1):
    server.wait_until(lambda: server.log().count(HEARD) == times)
