"""CUDA graphs on a CPU. As on a GPU, a capture changes nothing, and a replay repeats the kernels without the Python."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class FakeGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls, self._overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, arguments = kwargs or {}, operator._schema.arguments
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        written = [given.get(own.name) for own in arguments if own.alias_info and own.alias_info.is_write]
        self._overwritten += [(tensor, tensor.clone()) for tensor in written if tensor is not None]
        result = operator(*args, **kwargs)
        is_real = not any(isinstance(own, torch.Tensor) and own.is_meta for own in tree_leaves(result))
        if is_real and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self._calls.append((operator, args, kwargs, [] if written else tree_leaves(result)))
        return result

    @contextmanager
    def capturing(self):
        try:
            with self:
                yield
        finally:
            with _bare():
                for tensor, before in reversed(self._overwritten):
                    tensor.copy_(before)
            self._overwritten.clear()

    def replay(self):
        with _bare():
            for operator, args, kwargs, outputs in self._calls:
                for held, new in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=False):
                    held.copy_(new)


@contextmanager
def _bare():
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        yield


def with_graphs(monkeypatch, state):
    """Replaces torch's streams and graphs. `state` is told of the debug mode, and of a capture's start and end."""
    stream = SimpleNamespace(wait_stream=lambda _: None)

    @contextmanager
    def graph(own, **_):
        with state.capturing(), own.capturing():
            yield

    fakes = {"CUDAGraph": FakeGraph, "graph": graph, "stream": nullcontext}
    fakes |= dict.fromkeys(("Stream", "current_stream"), lambda *_: stream)
    fakes |= {"get_sync_debug_mode": lambda: state.mode, "set_sync_debug_mode": lambda own: setattr(state, "mode", own)}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
