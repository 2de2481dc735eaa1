"""The served models as the gateway sees them: their names, their health, and the way to each."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from greenroom.gateway.metrics import ModelMetrics
from greenroom.spec.checkpoint import GenerationDefaults, Task
from greenroom.spec.errors import RequestError
from greenroom.transport.messages import Edition, ModelStatus

LOADING = "The model is loading."
DRAINING = "The server is shutting down."
_ABILITIES = {"generate": "generate text", "embed": "make embeddings", "score": "rerank"}


@dataclass(eq=False)
class Model:
    names: tuple[str, ...]
    task: Task
    defaults: GenerationDefaults
    send: Callable[[object], None]  # to its tokenizer
    metrics: ModelMetrics
    refusal: str | None = LOADING  # why it takes no request, if it takes none
    status: ModelStatus | None = None  # the latest in which it was up
    parent: "Model | None" = None  # of a LoRA adapter
    adapter: str = ""  # the id of its content
    is_virtual: bool = False  # then `send` leads to the conductor

    @property
    def base(self) -> "Model":
        """Its state is always current, while an adapter's is as of when it was looked up."""
        return self.parent or self

    @property
    def edition(self) -> Edition:
        return self.status.edition if self.status else Edition()

    def adapted(self) -> list["Model"]:
        """Its adapters as models. They show its state as it is now, so keep none beyond a request."""
        adapters = self.edition.adapters.items()
        return [replace(self, names=(name,), parent=self, adapter=id) for name, id in adapters]

    @property
    def max_model_len(self) -> int | None:
        return self.status.cache.max_model_len if self.status and self.status.cache else None

    def check_up(self) -> None:
        if refusal := self.base.refusal:
            raise RequestError(refusal, status=503)

    def check_serving(self) -> None:
        """A model that is up but has no engine still admits requests, which wait for one."""
        self.check_up()
        if not (self.status and self.status.has_engine):
            raise RequestError(f"No engine is serving {self.names[0]!r}. Requests wait for one.", status=503)


def find_model(models: list[Model], name: str | None, tasks: tuple[Task, ...]) -> Model:
    """With no name, the first that can do one of the tasks. With no tasks, any will do."""
    able = [model for model in models if not tasks or model.task in tasks]
    model = next((m for m in models if name in m.names), None) if name else (able or models)[0]
    if model is None:
        adapted = [each for base in models for each in base.adapted()]
        if found := [each for each in adapted if name in each.names]:
            return find_model([*models, *found], name, tasks)
        served = ", ".join(repr(model.names[0]) for model in (*models, *adapted))
        raise RequestError(
            f"The `model` {name!r:.200} does not exist. This server has {served}.", "model", 404
        )
    if model not in able:
        others = f"Use {able[0].names[0]!r}." if able else "This server has none that can."
        raise RequestError(f"The `model` {model.names[0]!r} cannot {_ABILITIES[tasks[0]]}. {others}", "model")
    return model
