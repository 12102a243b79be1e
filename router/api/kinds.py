"""The kinds of model, by TEI's names. The kind decides which routes a server has, on HTTP and on gRPC."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lockstep.proto.source.task import Task
from lockstep.router.errors import RequestError

Kind = Literal["generation", "embedding", "reranker", "classifier"]

_DESCRIPTIONS: dict[Kind, str] = {
    "generation": "a model that generates text",
    "embedding": "an embedding model",
    "reranker": "a reranker",
    "classifier": "a classifier",
}


class WrongKind(RequestError):
    status, error_type = 400, "wrong_model_type"


@dataclass(frozen=True)
class Served:
    """The loaded model's kind, and its routes on one protocol."""

    kind: Kind
    routes: Sequence[str]

    def refusal(self, wanted: str) -> WrongKind:
        model, routes = _DESCRIPTIONS[self.kind], ", ".join(self.routes)
        return WrongKind(f"This server has {model}, which cannot serve {wanted}. Its routes are {routes}")


def kind_of(task: Task) -> Kind:
    if task.kind == "classify":
        return "reranker" if len(task.labels) == 1 else "classifier"
    return "embedding" if task.kind == "embed" else "generation"


def dimensions(task: Task, vector_width: int) -> int:
    """Of an embedding that is asked for with no `dimensions`."""
    return min(task.dimensions or vector_width, vector_width)
