"""A pretend Apple GPU. Its tensors are really on the CPU, but keep to MPS's rules."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jouleroute import devices

MOVES = {"to", "cpu", "type_as"}
# These may be given tensors from both devices, and leave each where it is.
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
INDEXING = {"__getitem__", "__setitem__"}


def on_mps(tensor):
    # The storage holds the mark, so that views and a parameter's `.data` share it.
    return not tensor.is_mkldnn and hasattr(tensor.untyped_storage(), "pretends")


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def device_named(value):
    if isinstance(value, torch.device):
        return value.type
    return value[:3] if isinstance(value, str) and value in ("cpu", "mps", "mps:0") else None


class Mps(TorchFunctionMode):
    """`operations` counts what has run on it."""

    def __init__(self):
        super().__init__()
        self.operations, self._process = 0, os.getpid()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__" and function.__self__ is Tensor.device:
            return torch.device("mps:0") if on_mps(args[0]) else function(*args)
        if name in MAY_MIX or name == "__len__" or function is torch.device:
            return function(*args, **kwargs)
        given = (*args, *kwargs.values())
        tensors, target = (
            list(tensors_in(given)),
            next(filter(None, map(device_named, given)), None),
        )
        there = [on_mps(tensor) for tensor in tensors]
        if target != "mps" and not any(there):
            return function(*args, **kwargs)
        if os.getpid() != self._process:
            raise RuntimeError("MPS cannot be used in a forked process")
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert mps:0 device type tensor to numpy")
        mixed = any(tensor.dim() and not moved for tensor, moved in zip(tensors, there))
        if name in MOVES:
            target = "cpu" if name == "cpu" else target or ("mps" if there[-1] else "cpu")
        elif mixed and not target and not (name in INDEXING and there[0]):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        self.operations += 1
        args = ["cpu" if device_named(value) else value for value in args]
        kwargs = {key: "cpu" if device_named(value) else value for key, value in kwargs.items()}
        result = function(*args, **kwargs)
        if target and there and there[0] != (target == "mps") and isinstance(result, Tensor):
            result = result.clone()
        for tensor in tensors_in([result]) if target != "cpu" else ():
            if tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            tensor.untyped_storage().pretends = True
        return result


@contextmanager
def pretend_mps():
    """In this thread, PyTorch has an MPS device."""
    with (
        mock.patch.object(torch.backends.mps, "is_available", lambda: True),
        mock.patch.object(torch.mps, "synchronize"),
        mock.patch.object(devices, "_gpu_opened_by", None),
        Mps() as device,
    ):
        yield device
