"""A second torch device, "standin", that keeps real values in the CPU's memory.

It follows a GPU's rules: an operation on tensors or generators of two devices is an error, and so
is `.numpy()`. Code that runs on it moves its data correctly; it says nothing of a GPU's speed or
rounding. torch cannot forget a device, so `register` is for `pytest --device standin` and for
subprocesses only.
"""

import os
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"

aten = torch.ops.aten
_FACTORIES = (
    "arange empty empty_strided eye full linspace logspace normal ones rand randint randn randperm "
    "scalar_tensor tril_indices triu_indices zeros _efficientzerotensor"
)
# A GPU tensor, too, may be indexed by CPU tensors.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_kept_alive = []
# By address, since an operation is handed a new Python object for the same generator.
_generators = WeakValueDictionary()


class StandInTensor(torch.Tensor):
    """A tensor that claims the stand-in device. `host` is the CPU tensor with its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            host.stride(),
            host.storage_offset(),
            dtype=host.dtype,
            device=torch.device(NAME, 0),
        )
        tensor.host = host
        return tensor

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        """`Module.double()` replaces a parameter's values in this way."""
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def __repr__(self):
        return f"{NAME}({self.host})"

    def __format__(self, spec):
        return format(self.host, spec)

    def tolist(self):
        return self.host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy. Use Tensor.cpu()")
        return self.host.numpy().copy()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **(kwargs or {}))


class Generator(torch.Generator):
    """Takes the place of `torch.Generator`, which cannot be made for a device written in Python."""

    def __new__(cls, device="cpu"):
        stands_in = torch.device(device or "cpu").type == NAME
        generator = super().__new__(cls, "cpu" if stands_in else device)
        if stands_in:
            _generators[generator._cdata] = generator
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return torch.device(NAME, 0) if self._cdata in _generators else super().device


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, member) for member in value])
    return function(value)


def _run(operation, *args, **kwargs):
    """Do `operation` on the CPU, after the checks that a GPU would make."""
    wrappers = {}

    def to_host(value, any_device=False):
        if isinstance(value, StandInTensor):
            wrappers[id(value.host)] = value
            return value.host
        # As on a GPU, a CPU tensor with no axes counts as a plain number.
        on_cpu = isinstance(value, torch.Tensor) and value.ndim > 0
        on_cpu |= isinstance(value, torch._C.Generator) and value._cdata not in _generators
        if on_cpu and not any_device:
            raise RuntimeError(
                f"Expected all tensors and generators to be on the same device, but {operation} "
                f"found two devices, {NAME}:0 and cpu!"
            )
        return value

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        return wrappers[id(value)] if id(value) in wrappers else StandInTensor(value)

    copies, indexes = operation is aten.copy_.default, operation.overloadpacket in _INDEXING
    hosts = [
        _mapped(partial(to_host, any_device=copies or (indexes and place == 1)), value)
        for place, value in enumerate(args)
    ]
    options = {name: _mapped(to_host, value) for name, value in kwargs.items()}
    leaves = options.get("device") is not None and options["device"].type != NAME
    if options.get("device") is not None:
        options["device"] = torch.device("cpu")
    writes_first = args and (alias := operation._schema.arguments[0].alias_info) and alias.is_write
    if writes_first and type(args[0]) is torch.Tensor and not copies:
        raise RuntimeError(f"{operation} cannot write from {NAME}:0 into a tensor on the cpu!")
    result = operation(*hosts, **options)
    if copies:
        return args[0]
    if leaves:
        return result
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, args, kwargs, args[0])
    return _mapped(to_device, result)


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=)` comes here, as it bypasses `__torch_dispatch__`."""
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def register():
    """Make "standin" a device of this process."""
    if _kept_alive:
        return
    _setup_privateuseone_for_python_backend(NAME)
    kernels = torch.library.Library("aten", "IMPL")
    _kept_alive.append(kernels)
    for name in _FACTORIES.split():
        for overload in getattr(aten, name).overloads():
            operation = getattr(getattr(aten, name), overload)
            if "device" in (argument.name for argument in operation._schema.arguments):
                kernels.impl(operation, partial(_run, operation), "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    torch.Generator = Generator


def environment(folder):
    """Variables under which every Python process registers the device as it imports torch.

    torch loads device plug-ins from packages' entry points; this writes one into `folder`.
    """
    package = folder / "stand_in_device-1.dist-info"
    package.mkdir(exist_ok=True)
    (package / "METADATA").write_text("Name: stand_in_device\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[torch.backends]\n{NAME} = {__name__}:register\n")
    paths = [folder, Path(__file__).parent, os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
