"""Brings a draft model up, perhaps while its worker starts on another thread."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.spec.errors import SetupError
from greenroom.spec.options import Deployment
from greenroom.workers.drafting.draft_cache import DraftCache
from greenroom.workers.drafting.model_drafter import BATCH, ModelDrafter
from greenroom.workers.startup import start_runner

log = logging.getLogger(__name__)


def load_model_drafter(deployment: Deployment, name: str) -> ModelDrafter:
    served = deployment.model_of(name)
    assert served.draft.model is not None
    with _named_in_messages():
        log.info("Loading %s", served.draft.model.path)
        runner, cache = start_runner(served.draft.model, deployment.worker_options(name), BATCH)
    return ModelDrafter(
        runner,
        DraftCache(cache, served.batch.enable_prefix_caching),
        cache,
        served.draft,
        served.checkpoint.config.vocab_size,
        works_ahead=name in deployment.drafters_apart,
    )


@contextmanager
def _named_in_messages() -> Iterator[None]:
    """Or what this thread logs and raises would seem to be about the target."""
    thread, handlers, prefix = threading.get_ident(), logging.getLogger().handlers[:], "Draft model: "

    def name(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            record.msg = prefix + str(record.msg).removeprefix(prefix)
        return True

    for handler in handlers:
        handler.addFilter(name)
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{prefix}{error}") from None
    finally:
        for handler in handlers:
            handler.removeFilter(name)
