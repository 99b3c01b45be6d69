"""`Block` and `HybridBlock`."""

from __future__ import annotations

from typing import Any

from ndengine.gluon.parameter import Parameter
from ndengine.graph.cached_op import CachedOp, invalidate_all


class Block:
    """A piece of a network. Blocks and parameters that are set as attributes belong to it."""

    def __init__(self) -> None:
        self._children: dict[str, Block] = {}
        self._reg_params: dict[str, Parameter] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Block):
            self._children[name] = value
        elif isinstance(value, Parameter):
            self._reg_params[name] = value
        super().__setattr__(name, value)

    def register_child(self, block: Block, name: str | None = None) -> None:
        """Make `block` part of this one."""
        self._children[name or str(len(self._children))] = block
        invalidate_all()

    def collect_params(self) -> dict[str, Parameter]:
        """The parameters of this block and of those inside it, by attribute path."""
        found = dict(self._reg_params)
        for name, child in self._children.items():
            found |= {f"{name}.{path}": p for path, p in child.collect_params().items()}
        return found

    def initialize(self, init: Any = "uniform", device: Any = None) -> None:
        """Initialise every parameter, with `init` where it has no initializer of its own."""
        for parameter in self.collect_params().values():
            parameter.initialize(None, device, init)

    def hybridize(self, active: bool = True) -> None:
        """Compile the hybrid blocks inside this one."""
        for child in self._children.values():
            child.hybridize(active)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define `forward`.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


class HybridBlock(Block):
    """A block whose `forward` can be traced and compiled."""

    _cached_op: CachedOp | None = None

    def hybridize(self, active: bool = True) -> None:
        """Run as one compiled op from now on; or, if not `active`, op by op again."""
        self._cached_op = CachedOp(self.forward, type(self).__name__) if active else None
        super().hybridize(active)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._cached_op or self.forward)(*args, **kwargs)
