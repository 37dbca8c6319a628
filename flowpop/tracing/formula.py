"""A user's torch function as a graph of its operations, whose parts can be evaluated alone."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# After one of these, the function knows a tensor's values, and may go on outside torch.
_READS_VALUES = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__"}
_READS_VALUES |= {"__bool__", "__setitem__", "is_nonzero", "equal", "allclose"}
# Operations whose result jumps, besides those that give integers or booleans.
_JUMPS = {"floor", "ceil", "round", "trunc", "frac", "sign", "heaviside", "remainder", "fmod"}
_JUMPS |= {"floor_divide", "__floordiv__", "__mod__"}


class NoFormula(Exception):
    """The function does something that a graph of torch operations cannot repeat."""


@dataclass(eq=False)
class Node:
    """One operation, whose arguments may be other nodes; or an input, which has only a `name`.

    Attributes:
        name: That of the operation, such as "mul", or of the input.
        inputs: The names of the inputs that the result depends on.
        jumps: Those of them in which it may be discontinuous.
    """

    name: str
    inputs: frozenset[str]
    jumps: frozenset[str] = frozenset()
    operation: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, operation: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> "Node":
        """The node for `operation(*arguments, **keywords)`."""
        node = cls(operation.__name__, frozenset(), frozenset(), operation, arguments, keywords)
        for parent in node.parents:
            node.inputs, node.jumps = node.inputs | parent.inputs, node.jumps | parent.jumps
        return node

    @property
    def parents(self) -> list["Node"]:
        """The nodes among its arguments."""
        leaves = tree_leaves((self.arguments, dict(self.keywords)))
        return [leaf for leaf in leaves if isinstance(leaf, Node)]

    @cached_property
    def _steps(self) -> list["Node"]:
        """This node and all that it needs, each after its own parents."""
        ordered: dict[Node, None] = {}
        waiting = [self]
        while waiting:
            missing = [parent for parent in waiting[-1].parents if parent not in ordered]
            if missing:
                waiting += missing
            else:
                ordered[waiting.pop()] = None
        return list(ordered)

    def value(self, inputs: Mapping[str, Tensor]) -> Any:
        """The node's result for these values of its `inputs`."""
        known: dict[Node, Any] = {}
        for step in self._steps:
            if step.operation is None:
                known[step] = inputs[step.name]
            else:
                given, named = _replaced(
                    (step.arguments, step.keywords), Node, lambda node: known[node]
                )
                known[step] = step.operation(*given, **named)
        return known[self]


def _replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_replaced(item, kind, change) for item in value)
    if isinstance(value, dict):
        return {key: _replaced(item, kind, change) for key, item in value.items()}
    return value


class _Watcher(TorchFunctionMode):
    """Gives a node to each tensor that is computed from the `inputs`."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        # Each tensor is kept, so that no later one gets the same id.
        self.seen = {id(x): (x, Node(name, frozenset([name]))) for name, x in inputs.items()}

    def node_of(self, tensor: Tensor) -> Node | Tensor:
        return self.seen[id(tensor)][1] if id(tensor) in self.seen else tensor

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given, named = _replaced((tuple(args), kwargs or {}), Tensor, self.node_of)
        result, name = function(*args, **(kwargs or {})), function.__name__
        in_place = name.endswith("_") and not name.endswith("__")
        node = Node.of(getattr(Tensor, name[:-1]) if in_place else function, *given, **named)
        if node.inputs and name in _READS_VALUES and not _is_assertion(node):
            raise NoFormula
        if node.inputs and (in_place or not (args and result is args[0])):
            is_one = isinstance(result, Tensor)
            outputs = result if isinstance(result, tuple | list) else [result]
            for index, output in zip(itertools.count(), outputs):
                if isinstance(output, Tensor):
                    own = node if is_one else Node.of(getitem, node, index)
                    if node.name in _JUMPS or not output.is_floating_point():
                        own.jumps = own.inputs
                    self.seen[id(output)] = output, own
        return result


def _is_assertion(read: Node) -> bool:
    """Whether it is how `torch.distributions` checks its arguments, which changes no value."""
    return [parent.name for parent in read.parents] == ["_is_all_true"]


@torch.no_grad()
def formula_of(function: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> Node:
    """The operations that `function(**inputs)` makes. They may hold only for these shapes.

    Raises:
        NoFormula: If it reads a tensor's values, or its result does not come from the inputs.
    """
    own = {name: values.clone() for name, values in inputs.items()}
    with _Watcher(own) as watcher:
        result = function(**own)
    if not isinstance(node := watcher.node_of(result), Node):
        raise NoFormula
    return node
