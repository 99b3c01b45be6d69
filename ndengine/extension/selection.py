"""Choose the subgraphs of a graph, so that making each one a single node leaves no cycle.

Nodes are numbers here: their places in a topological order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence

from ndengine.errors import ArgumentError

#: The label of a node that may not be in a subgraph, and of one that may join any neighbour.
UNSUPPORTED, ANY = -2, -1


class Selector:
    """Grows one subgraph at a time. A node is given as its place in the list of nodes."""

    def select(self, node: int) -> bool:
        """Whether to start a subgraph here."""
        raise NotImplementedError("a selector must define `select`.")

    def select_input(self, node: int, input_node: int) -> bool:
        """Whether to add an input of a node that is in the subgraph."""
        return False

    def select_output(self, node: int, output_node: int) -> bool:
        """Whether to add a consumer of a node that is in the subgraph."""
        return False

    def filter(self, candidates: list[int]) -> Sequence[int]:
        """Which nodes of the grown subgraph to keep."""
        return candidates

    def reset(self) -> None:
        """Hear that the subgraph would have made a cycle, and is about to be grown again."""


class ByLabel(Selector):
    """Joins neighbours whose labels are equal, or of which one is `ANY`."""

    def __init__(self, labels: Sequence[int]) -> None:
        self.labels = labels

    def select(self, node: int) -> bool:
        return self.labels[node] != UNSUPPORTED

    def select_input(self, node: int, input_node: int) -> bool:
        pair = self.labels[node], self.labels[input_node]
        return UNSUPPORTED not in pair and (ANY in pair or pair[0] == pair[1])

    select_output = select_input  # type: ignore[assignment]


class Search:
    """`inputs` lists the producers that each node needs.

    `variables` are offered to the selector, but stay outside. Nodes in `fixed` are not offered.
    """

    def __init__(
        self, inputs: Sequence[Sequence[int]], variables: Collection[int], fixed: Collection[int]
    ) -> None:
        self.inputs, self.variables, self.fixed = inputs, variables, fixed
        self.consumers: list[list[int]] = [[] for _ in inputs]
        for node, producers in enumerate(inputs):
            for producer in dict.fromkeys(producers):
                self.consumers[producer].append(node)
        #: The subgraph of each node that has one, and the last such node.
        self.claimed: dict[int, list[int]] = {}
        self.last_claimed = 0

    def subgraphs(self, selector: Selector) -> Iterator[list[int]]:
        """The nodes of each subgraph, in order."""
        for seed in range(len(self.inputs)):
            if self._is_free(seed) and selector.select(seed):
                grown = self._grown_without_cycle(selector, seed)
                kept = set(selector.filter(list(grown)))
                if kept - set(grown):
                    raise ArgumentError(f"the filter kept {sorted(kept)}, of the nodes {grown}.")
                members = {node for node in kept if node not in self.variables}
                while offenders := self._offenders(members):  # the filter has left a hole
                    members -= offenders
                if group := sorted(members):
                    self.claimed |= dict.fromkeys(group, group)
                    self.last_claimed = max(self.last_claimed, group[-1])
                    yield group

    def _is_free(self, node: int) -> bool:
        return node not in self.claimed and node not in self.fixed

    def _grown_without_cycle(self, selector: Selector, seed: int) -> list[int]:
        excluded: set[int] = set()
        while seed not in excluded:
            grown = self._grown(selector, seed, excluded)
            offenders = self._offenders({node for node in grown if node not in self.variables})
            if not offenders:
                return sorted(grown)
            excluded |= offenders
            selector.reset()
        return [seed]

    def _grown(self, selector: Selector, seed: int, excluded: set[int]) -> set[int]:
        members, queue = {seed}, deque([seed])
        while queue:
            node = queue.popleft()
            sides = (self.inputs, selector.select_input), (self.consumers, selector.select_output)
            for neighbours, accepts in sides:
                for other in neighbours[node]:
                    open_ = other not in members and other not in excluded and self._is_free(other)
                    if open_ and accepts(node, other):
                        members.add(other)
                        queue.append(other)
        return members

    def _offenders(self, members: set[int]) -> set[int]:
        """The members at which a path that has left them comes back.

        A path can go backward only through an earlier subgraph, which acts as one node.
        """
        limit = max(max(members, default=0), self.last_claimed)
        stack = [x for node in members for x in self.consumers[node] if x not in members]
        seen: set[int] = set()
        offenders = set()
        while stack:
            node = stack.pop()
            if node in members:
                offenders.add(node)
            elif node not in seen and node <= limit:
                group = self.claimed.get(node, [node])
                seen.update(group)
                stack += [x for member in group for x in self.consumers[member]]
        return offenders
