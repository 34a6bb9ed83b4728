"""A stand-in for Apple's GPU that computes on the CPU, and raises where MPS would."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from easylens.loading import LoadedModel, ModelSource

CPU, MPS = torch.device("cpu"), torch.device("mps")


def is_on_mps(value):
    return value == MPS if isinstance(value, torch.device) else getattr(value, "is_on_simulated_mps", False)


@contextmanager
def load_on_simulated_mps(checkpoint):
    """Yield a model source whose weights are on the simulated device."""
    source = ModelSource(checkpoint, "cpu", "float32")
    model = source.load()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.is_on_simulated_mps = True
    with SimulatedMps():
        yield LoadedModel(source.name, model, source.backbone.processor)


class SimulatedMps(TorchFunctionMode):
    """Tracks the tensors that would be on MPS, and rejects float64 values and NumPy conversions among them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if not any(map(is_on_mps, leaves)):
            return function(*args, **kwargs)
        if function == Tensor.device.__get__:
            return MPS
        if function == Tensor.is_cpu.__get__:
            return False
        if function in (Tensor.numpy, Tensor.__array__):
            raise TypeError("Can't convert an MPS tensor to NumPy.")

        is_result_on_mps = function is not Tensor.cpu
        if function is Tensor.to:
            targets = [leaf for leaf in leaves[1:] if isinstance(leaf, torch.device | str | Tensor)]
            is_result_on_mps = is_on_mps(targets[0]) if targets else True
        cpu_args, cpu_kwargs = tree_map(
            lambda leaf: CPU if isinstance(leaf, torch.device) and leaf == MPS else leaf, (args, kwargs)
        )
        result = function(*cpu_args, **cpu_kwargs)
        if function in (Tensor.to, Tensor.cpu, torch.as_tensor) and result is args[0]:
            result = result.view_as(result)  # another object, so that the source keeps its device
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and is_result_on_mps:
                if tensor.dtype == torch.float64:
                    raise TypeError(f"{function.__name__} makes a float64 tensor on MPS, which has no float64.")
                tensor.is_on_simulated_mps = True
        return result
