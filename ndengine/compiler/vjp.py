"""Split a plan into a forward program that keeps what is needed, and backward programs that use it.

The gradient rules are traced once for each signature. What the tape saves is exactly what the
traced backward graph reads, and a plain backward pass runs compiled programs on raw buffers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ndengine.compiler import layout, rewrite
from ndengine.compiler.autodiff import gradients
from ndengine.compiler.plan import Plan
from ndengine.compiler.program import Program
from ndengine.errors import AutogradError
from ndengine.ir.graph import Graph, ordered, replay
from ndengine.ir.op import Node, Op, literal, placeholder
from ndengine.ops.array.creation import positions
from ndengine.ops.elementwise import cast
from ndengine.ops.families import Elementwise, graph_op
from ndengine.ops.nn.layout import reorder
from ndengine.storage import dtypes
from ndengine.storage.spec import Spec


class Backward(NamedTuple):
    """`program.run(*saved, *seeds)` gives the gradients of the parents listed in `reached`."""

    program: Program
    reached: list[int]
    specs: list[Spec]
    unreached: list[int]


def _cheap_to_redo(node: Node) -> bool:
    """Whether backward should compute `node` again rather than have it saved."""
    if node.offset is not None or node.op in (literal, positions) or node.spec.weak:
        return node.op is not None
    if not isinstance(node.op, Elementwise):
        # An input is usually kept anyway, and a second copy in another layout would double it.
        return node.op is reorder and node.inputs[0].source()[0].op is None
    read = sum(
        x.source()[0].spec.nbytes for x in node.inputs if x.op is not literal and not x.spec.weak
    )
    return node.op.exact and (
        2 * read <= node.spec.nbytes or (node.op is cast and read <= node.spec.nbytes)
    )


class Derivative:
    """How to differentiate a plan with respect to the inputs at the positions `wanted`.

    Run `forward` in place of the plan. `residuals` lists what to save, as positions among the
    operands and then the outputs of `forward`. Plain backward needs the first `needed` of them. The
    rest are inputs, from which a recorded backward or a symbol can be rebuilt.
    """

    def __init__(self, plan: Plan, wanted: Sequence[int]) -> None:
        self.plan, self.wanted, self.name = plan, wanted, plan.call.op.name
        self.graph = graph = layout.carry(rewrite.inline(plan.graph))
        self._parts: dict[tuple[Node, int], Node] = {}
        #: A cache for whoever calls `backward` and `backward_op`.
        self.backwards: dict[object, Any] = {}
        self.caches = (self.backwards,)
        self.parents = range(len(wanted))
        if set(wanted) & set(plan.written):
            raise AutogradError(
                f"{self.name}: it changes an input that has a gradient or a history. Call it"
                " under `autograd.pause()`."
            )
        changed = {target for target, _ in graph.stores}
        self._known = {x: k for k, x in enumerate(graph.inputs) if x not in changed}
        self._forward = {*ordered(graph.outputs), *graph.inputs}
        self._whole: dict[Node, Node] = {}
        for k, x in enumerate(graph.outputs, len(graph.inputs)):
            source = x.source()[0]
            if source.op is not None and not plan.is_view:
                self._known.setdefault(x, k)
                if x is not source and x.spec.contiguous and x.size == source.size:
                    self._whole.setdefault(source, x)

        seeds = [spec.dense() if dtypes.rank(spec.dtype) >= 2 else None for spec in plan.outputs]
        full = self._gradient_graph(seeds, self.parents)
        #: The parents that get a gradient from it.
        self.reached = [k for k, x in enumerate(full.outputs) if x is not None]
        self._saved = self._find_residuals(full, set())
        if plan.elementwise:  # its backward is one loop, whose time is that of what it reads
            self._saved = self._find_residuals(full, self._implied())
        hidden = [x for x in self._saved if x not in self._known]
        # Hidden outputs have no history, so a recorded backward computes them again from inputs.
        self._origins = dict(self._known)
        sources = {*ordered(hidden, stop=self._origins), *(x for x in graph.inputs if x.spec.weak)}
        hidden += [
            x for x in graph.inputs if x in changed and x in sources and x not in set(hidden)
        ]
        self.forward = plan
        if hidden:
            longer = Graph(graph.inputs, [*graph.outputs, *hidden], graph.stores)
            self.forward = Plan(plan.call, longer, plan.single, plan.visible, recorded=True)
            self._known |= {x: k for k, x in enumerate(hidden, len(graph.inputs) + plan.visible)}
            self._origins |= {x: self._known[x] for x in hidden if x in changed}
        elif plan.parallel and not plan.inline:
            self.forward = Plan(plan.call, plan.graph, plan.single, plan.visible, recorded=True)
        self.residuals = [self._known[x] for x in self._saved]
        self.needed = len(self.residuals)
        self.residuals += sorted(
            {k for x, k in self._origins.items() if x in sources} - set(self.residuals)
        )

    def _gradient_graph(self, seeds: Sequence[Spec | None], parents: Sequence[int]) -> Graph:
        """A graph from the seeds, with the forward graph left dangling. Zero gradients are None."""
        nodes = [None if spec is None else placeholder(spec) for spec in seeds]
        inputs = [self.graph.inputs[self.wanted[k]] for k in parents]
        found = gradients(self.graph.outputs, nodes, inputs, self._parts)
        return Graph([x for x in nodes if x is not None], found)  # type: ignore[arg-type]

    def _find_residuals(self, full: Graph, redone: set[Node]) -> list[Node]:
        forward = self._forward - redone
        seen = {x for x in full.outputs if x is not None}
        stack, found = list(seen), set()
        while stack:
            node = stack.pop()
            is_part = node.op is not None and node.op.name == "output" and node.inputs[0] in forward
            if node in self._whole and node not in self._known:
                found.add(self._whole[node])
            elif node in self._known or is_part or (node in forward and not _cheap_to_redo(node)):
                found.add(node)
            else:
                stack += [x for x in node.inputs if x not in seen]
                seen.update(node.inputs)
        return sorted(found, key=lambda node: node.serial)

    def _implied(self) -> set[Node]:
        """The values that simple arithmetic gives from earlier ones that are saved."""
        at_hand, implied = set(self._saved), set()
        for node in ordered(self._saved):
            simple = isinstance(node.op, Elementwise) and node.op.exact and node not in self._known
            if simple and all(x in at_hand or x.op is literal or x.spec.weak for x in node.inputs):
                at_hand.add(node)
                implied.add(node)
        return implied

    def _close(self, dangling: Graph, saved: dict[Node, int]) -> tuple[Graph, list[int]]:
        """Feed a gradient graph from placeholders for `saved`. Also list its non-zero outputs."""
        specs = [*self.plan.call.specs, *self.forward.outputs]
        given = {x: placeholder(specs[k]) for x, k in saved.items()}
        inputs = [*given.values(), *dangling.inputs]
        for source, x in self._whole.items():
            if x in given and source not in given:
                given[source] = given[x].reshape(source.shape)
        reached = [k for k, x in enumerate(dangling.outputs) if x is not None]
        results = [dangling.outputs[k] for k in reached]
        # A forward value that is computed again should take up memory only once it is needed.
        order: dict[Node, None] = dict.fromkeys(given)
        for node in (
            *(x for x in ordered(results, stop=given) if x not in self._forward),
            *results,
        ):
            order.update(dict.fromkeys(ordered([node], stop=order)))
        return Graph(inputs, replay(results, given, order=order)), reached

    def backward(
        self, seeds: Sequence[Spec | None], parents: Sequence[int], spend: bool
    ) -> Backward:
        """The program for seeds of these specs, None if absent, and for some of the parents.

        With `spend`, it may use the hidden outputs as scratch once it has read them.
        """
        saved = dict(zip(self._saved, self.residuals, strict=False))
        graph, reached = self._close(self._gradient_graph(seeds, parents), saved)
        first_hidden = len(self.graph.inputs) + self.plan.visible
        spent = [place for place, k in enumerate(saved.values()) if spend and k >= first_hidden]
        name, hot = f"the gradient of {self.name}", self.plan.call.op.hot
        reached = [parents[k] for k in reached]
        devices = [self.plan.call.specs[self.wanted[k]].device for k in reached]
        program = Program(graph, name=name, aliases=True, hot=hot, spent=spent, devices=devices)
        specs = [spec.on(device) for spec, device in zip(program.specs, devices, strict=True)]
        return Backward(program, reached, specs, [k for k in parents if k not in reached])

    def backward_op(
        self, seeds: Sequence[Spec | None], parents: Sequence[int]
    ) -> tuple[Op, list[int], list[int]]:
        """Backward as an op on inputs, visible outputs and seeds, so that it can be recorded.

        Also returns the positions that its first inputs stand for, and the parents it reaches.
        """
        saved = {x: k for x, k in self._origins.items() if k in self.residuals}
        graph, reached = self._close(self._gradient_graph(seeds, parents), saved)
        return (
            graph_op(f"{self.name}_backward", graph),
            list(saved.values()),
            [parents[k] for k in reached],
        )
