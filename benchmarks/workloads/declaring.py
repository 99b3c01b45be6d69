"""How a workload is declared: its sizes, and what a library has to run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Function = Callable[..., Any]
MODELS: dict[str, Function] = {}
CASES: list["Case"] = []


@dataclass
class Program:
    """A step calls `use(net, *batch)` for each batch. In training, that gives losses to descend.

    `net` is the part that is hybridized or exported. `flops` defaults to those of the matrix
    products and convolutions, and `traffic` to one visit to each input, weight and result.
    """

    net: Function
    batches: list[tuple[Any, ...]]
    use: Function = lambda net, *batch: net(*batch)
    flops: int | None = None
    traffic: int | None = None
    #: How often `use` has to read all the weights.
    calls: int = 1
    #: For each argument of `net` whose shape changes between calls, the axis that does.
    varying: dict[int, int] = field(default_factory=dict)
    #: `use` takes slopes along the last array of the batch.
    sloped: bool = False


@dataclass(frozen=True)
class Case:
    """A workload at one size. `without` has the peers that cannot run it."""

    suite: str
    name: str
    model: str
    sizes: tuple[Any, ...]
    dtype: str = "float32"
    optimizer: str = "SGD"
    without: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.suite}: {self.name}"

    def program(self, lib: Any) -> Program:
        return MODELS[self.model](lib, *self.sizes)


def size(*sizes: Any, **options: str) -> tuple[tuple[Any, ...], dict[str, str]]:
    """A model's arguments, with its `dtype` or `optimizer` if they are not the default."""
    return sizes, options


def workload(title: str, without: tuple[str, ...] = (), **suites: list[Any]) -> Function:
    """Enrol a model in some suites, smallest size first. `title` is formatted with the sizes."""

    def enrol(model: Function) -> Function:
        MODELS[model.__name__] = model
        for suite, listed in suites.items():
            for sizes, options in listed:
                shown = ("-".join(map(str, x)) if isinstance(x, list) else x for x in sizes)
                name = ", ".join([title.format(*shown), *options.values()])
                CASES.append(Case(suite, name, model.__name__, sizes, without=without, **options))
        return model

    return enrol


def smallest() -> dict[str, Case]:
    """The first case of each model."""
    return {case.model: case for case in reversed(CASES)}


def supervised(lib: Any, net: Function, inputs: tuple[Any, ...], target: Any, loss: str) -> Program:
    """Fit `net` to a target, or just call it if the suite is not one of training."""
    if not lib.training:
        return Program(net, [inputs])
    loss_of = lib.loss(loss)
    return Program(net, [(target, *inputs)], lambda net, y, *xs: loss_of(net(*xs), y))


def classifier(lib: Any, net: Function, x: Any, batch: int, classes: int) -> Program:
    return supervised(lib, net, (x,), lib.integers(classes, batch), "cross_entropy")
