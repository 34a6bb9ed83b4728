"""Temporary, thread-safe wrapping of a model's methods, and observation of its vision blocks."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from operator import attrgetter
from threading import Lock
from typing import Any, Protocol

import torch
from torch import Tensor, nn

Forward = Callable[..., Any]

# Both are keyed by (id of the owner, method name), and guarded by `_lock`.
_reference_counts: Counter[tuple[int, str]] = Counter()
_original_attributes: dict[tuple[int, str], Any] = {}  # None if the owner inherited the method
_lock = Lock()


def resolve_method_owner(root: Any, path: str) -> tuple[Any, str]:
    """Return the object that owns the method at the dotted `path` below `root`, and the method's name."""
    owner_path, _, name = path.rpartition(".")
    owner = attrgetter(owner_path)(root) if owner_path else root
    return owner, name


def bind_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of `function` by parameter name."""
    parameter_names = inspect.signature(function).parameters if args else ()
    return dict(zip(parameter_names, args, strict=False), **kwargs)


@contextmanager
def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Redirect `owner.name(...)` to `wrapper(original_method, ...)` within the context.

    Overlapping contexts share the first one's `wrapper`. The last to exit restores the original attribute.
    """
    key = (id(owner), name)
    with _lock:
        if not _reference_counts[key]:
            method = getattr(owner, name)
            _original_attributes[key] = vars(owner).get(name)
            # Each attribute lookup creates a new bound method, and `torch.compile` would recompile for each one.
            stable_method = partial(method.__func__, method.__self__) if inspect.ismethod(method) else method
            setattr(owner, name, update_wrapper(partial(wrapper, stable_method), method))
        _reference_counts[key] += 1
    try:
        yield
    finally:
        with _lock:
            _reference_counts[key] -= 1
            if not _reference_counts[key]:
                del _reference_counts[key]
                original_attribute = _original_attributes.pop(key)
                if original_attribute is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original_attribute)


class StopForward(Exception):
    """Raised to abort a forward pass once the required modules have run."""


class BlockObserver(Protocol):
    """A callback that can read and replace the output of each vision block."""

    def after_block(
        self, index: int, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        """Return the value to use as the output of block `index`, given `output = forward(*args, **kwargs)`."""


_current_observer: ContextVar[BlockObserver | None] = ContextVar("current_observer", default=None)


@contextmanager
def observe_blocks(
    blocks: Sequence[nn.Module], observer: BlockObserver, mergers: Mapping[int, nn.Module] | None = None
) -> Iterator[None]:
    """Report this thread's calls of `blocks` to `observer` within the context.

    This wraps `forward` instead of registering forward hooks, because vLLM's Qwen blocks bypass hooks.

    Args:
        blocks: The vision blocks, in order.
        observer: Is called after each block.
        mergers: By block index, the modules of a packed encoder that merge and project that block's output. Their
            calls are stored in `observer.merger_calls`, if it has that attribute.
    """
    with ExitStack() as stack:
        for index, block in enumerate(blocks):
            stack.enter_context(wrap_method(block, "forward", partial(run_observed_block, index)))
        for index, merger in (mergers or {}).items():
            stack.enter_context(wrap_method(merger, "forward", partial(_run_observed_merger, index)))
        with _current_observer.set(observer):
            yield


@torch.compiler.disable
def run_observed_block(index: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Run block `index`, and pass its output through this thread's observer, if there is one."""
    output = forward(*args, **kwargs)
    observer = _current_observer.get()
    return output if observer is None else observer.after_block(index, forward, args, kwargs, output)


@torch.compiler.disable
def _run_observed_merger(index: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    merger_calls = getattr(_current_observer.get(), "merger_calls", None)
    if merger_calls is not None:
        merger_calls[index] = forward, output
    return output


def get_hidden_states(output: Any) -> Tensor:
    """Return the hidden states in a block's `output`, which is a tensor or a tuple that starts with one."""
    return output if isinstance(output, Tensor) else output[0]  # type: ignore[no-any-return]


def replace_hidden_states(output: Any, hidden_states: Tensor) -> Any:
    """Return a block's `output` with its hidden states replaced."""
    return hidden_states if isinstance(output, Tensor) else (hidden_states, *output[1:])


def flatten_tokens(hidden_states: Tensor) -> Tensor:
    """Reshape [..., width] to [rows, width]."""
    return hidden_states.reshape(-1, hidden_states.shape[-1])
