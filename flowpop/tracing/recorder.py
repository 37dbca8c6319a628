"""Recording what a torch function does at one point, as a straight NumPy program.

At a single point a likelihood is some hundreds of tiny operations. torch spends microseconds on
each, and NumPy a fraction of that. Recording also leaves out everything that does not depend on the
point, and does repeated work once. The model itself is only ever written in torch.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flowpop.cosmology import Array
from flowpop.tracing import operations

# Constants are called c0, c1, ... and variables v0, v1, ...
_NAME = re.compile(r"\b[cv]\d+\b")
# Recording keeps every intermediate value, and on tensors larger than this torch is as quick.
_MOST_ELEMENTS = 2**19


class NotRecordable(Exception):
    """A function cannot be recorded: its arrays are too large, or their shapes depend on values."""


class Program:
    """A recorded function, from a point (dimension,) to a tuple of NumPy values.

    It returns None at a point where the function would have taken another branch.

    Attributes:
        source: Its Python text.
        constants: The arrays and functions that the text refers to.
    """

    def __init__(self, source: str, constants: dict[str, Any]) -> None:
        self.source, self.constants = source, constants

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.source, self.constants)

    @property
    def has_branches(self) -> bool:
        """Whether the function branches on its values, so that the program may return None."""
        return "return None" in self.source

    @cached_property
    def _function(self) -> Callable[[Array], tuple[Any, ...] | None]:
        names = operations.NAMES | self.constants
        exec(self.source, names)
        return np.errstate(all="ignore")(names["program"])

    def __call__(self, point: Array) -> tuple[Any, ...] | None:
        """The function's results at `point`, or None if it would branch differently there."""
        return self._function(point)


class Recorder(TorchDispatchMode):
    """A context in which each torch operation that depends on `point` is written down as NumPy.

    A tensor of one element becomes a NumPy scalar, and any other an array of the same shape.

    Args:
        point: The function's argument, (1, dimension), on the CPU.
    """

    def __init__(self, point: Tensor) -> None:
        super().__init__()
        self._values: dict[str, Any] = {"point": point.numpy()[0].copy()}
        self._constants: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        # Tensors are known by their memory, so each is kept to stop that from being reused.
        self._known: dict[tuple[Any, ...], tuple[str, Tensor]] = {}
        self._bind(point, "point")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, which takes seconds, only to switch it off.
        return False

    def call(self, function: Callable[..., np.ndarray], *tensors: Tensor) -> Tensor:
        """Call a NumPy `function` on `tensors`, and record that call as a single step."""
        result = torch.from_numpy(function(*(tensor.numpy() for tensor in tensors)))
        arguments = ", ".join(self._shaped(tensor) for tensor in tensors)
        self._bind(result, f"{self._constant(function)}({arguments})")
        return result

    def program(self, outputs: Sequence[Tensor]) -> Program:
        """The program that gives `outputs`, without the lines that they do not need."""
        lines = [f"return ({', '.join(self._operand(x, x) for x in outputs)},)"]
        needed = set(_NAME.findall(lines[0]))
        for line in reversed(self._lines):
            if line.startswith("if") or line.split()[0] in needed:
                last_used = set(_NAME.findall(line)) - needed
                # An array that is freed at once leaves its memory, still in cache, to the next.
                if arrays := sorted(n for n in last_used if n[0] == "v" and self._is_array(n)):
                    lines.append(f"del {', '.join(arrays)}")
                lines.append(line)
                needed |= last_used
        source = "\n    ".join(["def program(point):", *reversed(lines)])
        return Program(source, {n: x for n, x in self._constants.items() if n in needed})

    def _is_array(self, name: str) -> bool:
        return isinstance(self._values[name], np.ndarray)

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        """Carry out one operation, and record it. torch calls this for every operation."""
        keywords, full_name = keywords or {}, operation.__name__
        name = full_name.split(".")[0]
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor)]
        if name in operations.OF_SHAPE_ALONE or all(_key(x) not in self._known for x in tensors):
            return operation(*arguments, **keywords)
        if max(x.numel() for x in tensors) > _MOST_ELEMENTS:
            raise NotRecordable(name)
        if name == "_local_scalar_dense":
            value = operation(*arguments)
            self._lines.append(f"if {self._known[_key(tensors[0])][0]} != {value!r}: return None")
            return value
        is_lookup = name == "index" and all(x.dtype != torch.bool for x in tensors[1:])
        if torch.Tag.dynamic_output_shape in operation.tags and not is_lookup:
            raise NotRecordable(name)
        if name.endswith("_"):
            # An operation in place is spelt for its argument as that was before.
            result = operation(arguments[0].clone(), *arguments[1:], **keywords)
            text = self._spell(name[:-1], full_name, arguments, keywords, result)
            result = arguments[0].copy_(result)
        else:
            result = operation(*arguments, **keywords)
            text = self._spell(name, full_name, arguments, keywords, result)
        if isinstance(result, Tensor):
            self._bind(result, text)
        elif isinstance(result, list | tuple):
            whole = self._line(text)
            for index, part in enumerate(result):
                self._bind(part, f"{whole}[{index}]")
        else:
            raise NotRecordable(name)
        return result

    def _spell(self, name: str, full_name: str, arguments: Any, keywords: Any, result: Any) -> str:
        """The NumPy expression of one operation."""
        first = arguments[0]
        if name == "unbind":
            return f"{self._shaped(first)}.swapaxes(0, {(*arguments[1:], 0)[0]})"
        if name in operations.UNCHANGED and result.numel() == first.numel():
            return self._operand(first, first)
        if name in ("stack", "cat") and all(part.numel() == 1 for part in first):
            return f"np.array([{', '.join(self._operand(part, part) for part in first)}])"
        if name in operations.ELEMENTWISE and keywords.keys() <= {"alpha", "value"}:
            table = operations.ON_SCALARS if result.numel() == 1 else operations.ELEMENTWISE
            # A comparison's numbers have its argument's type, and any other's its result's.
            like = first if result.dtype == torch.bool else result
            texts = {key: self._operand(value, like) for key, value in keywords.items()}
            return table[name](*(self._operand(value, like) for value in arguments), **texts)
        if name in operations.STRUCTURAL and not keywords:
            return operations.STRUCTURAL[name](*map(self._shaped, arguments))
        named = (f"{key}={self._shaped(value)}" for key, value in keywords.items())
        return f"in_torch({', '.join([repr(full_name), *map(self._shaped, arguments), *named])})"

    def _operand(self, value: Any, like: Tensor) -> str:
        """The text of an argument of an elementwise operation, whose result is `like`."""
        if value is None:
            return "None"
        if isinstance(value, Tensor) and _key(value) in self._known:
            return self._known[_key(value)][0]
        if isinstance(value, Tensor):
            array = value.detach().numpy().copy()
        else:
            array = np.array(value, _numpy_type(like))
        if array.size != 1:
            return self._constant(array)
        # Beside an array, NumPy takes an array of no dimensions quicker than it takes a scalar.
        return self._constant(array.flat[0] if like.numel() == 1 else array.reshape(()))

    def _shaped(self, value: Any) -> str:
        """The text of any argument, with tensors in their true shapes."""
        if isinstance(value, list | tuple):
            return f"({''.join(f'{self._shaped(item)}, ' for item in value)})"
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | None) else self._constant(value)
        if _key(value) not in self._known:
            return self._constant(value.detach().numpy().copy())
        name, shape = self._known[_key(value)][0], tuple(value.shape)
        return f"np.array({name}, ndmin={len(shape)})" if value.numel() == 1 else name

    def _constant(self, value: Any) -> str:
        """A name for `value`. Equal arrays share one, which shows up repeated work."""
        key = f"object {id(value)}"
        if isinstance(value, np.ndarray | np.generic):
            key = f"{type(value)} {value.dtype} {value.shape} {value.tobytes().hex()}"
        name = self._names.setdefault(key, f"c{len(self._names)}")
        self._constants.setdefault(name, value)
        self._values.setdefault(name, value)
        return name

    def _line(self, text: str) -> str:
        """The name of the variable that holds the expression `text`."""
        if text in self._values:
            return text
        if text not in self._names:
            name = self._names[text] = f"v{len(self._names)}"
            self._lines.append(f"{name} = {text}")
            with np.errstate(all="ignore"):
                self._values[name] = eval(text, dict(operations.NAMES), self._values)
        return self._names[text]

    def _bind(self, tensor: Tensor, text: str) -> None:
        """Let `text`, brought to the right shape and type, stand for `tensor` from now on."""
        if not tensor.numel():
            return
        name, kind = self._line(text), np.dtype(_numpy_type(tensor))
        value, is_scalar = self._values[name], tensor.numel() == 1
        if is_scalar and isinstance(value, np.ndarray):
            name = self._line(f"{name}.flat[0]")
        elif not is_scalar and value.shape != tensor.shape:
            name = self._line(f"{name}.reshape({tuple(tensor.shape)})")
        if value.dtype != kind:
            name = self._line(f"np.{kind}({name})" if is_scalar else f"{name}.astype(np.{kind})")
        self._known[_key(tensor)] = name, tensor


def _key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _numpy_type(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
