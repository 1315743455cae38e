"""Fake CUDA tensors that have values, for finding on a CPU what would fail or wait on a GPU.

torch's own fake tensors have no values, so a pass ends at its first wait and the waits cannot be counted. Here every
tensor is a real one on the CPU, and its storage bears the mark of the CUDA device that it claims to be on. What is
known only by running there, such as kernels and autocast, is not covered. A backward pass runs, and is not checked.
"""

import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mmrl
from tests.support.fake_graphs import with_graphs

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
_PACKAGE = str(Path(mmrl.__file__).parent)
_PROPERTIES = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cuda.__get__: lambda _: True,
    Tensor.is_cpu.__get__: lambda _: False,
}
_EFFICIENT = torch.ops.aten._scaled_dot_product_efficient_attention.default
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}  # whose indices may be on the host
_UNCHECKED = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "expand_as", "view_as", "reshape_as"}


def device_of(tensor):
    return getattr(_storage(tensor), "fake_device", CPU)


def _storage(tensor):
    while is_batchedtensor(tensor):  # transformers makes some masks under `vmap`
        tensor = get_unwrapped(tensor)
    return tensor.untyped_storage()


class _Syncs:
    """What torch does about a wait: in its debug mode it warns, and in a graph's capture it fails."""

    mode = "default"
    gpu = None  # the FakeCuda that is in use

    @contextmanager
    def capturing(self):
        self.gpu.note("read")  # torch.cuda.graph waits for the device first
        self.mode = "error"
        try:
            yield
        finally:
            self.mode = "default"

    def report(self):
        if self.mode == "error":
            raise RuntimeError("operation not permitted when stream is capturing")
        if self.mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


_SYNCS = _Syncs()


def _efficient_attention(query, key, value, mask, with_log_sum, scale):
    """CUDA's kernel, with its demands on the mask, and with its results laid out as torch's meta kernel says."""
    assert mask.dtype == query.dtype
    assert mask.shape == (*query.shape[:3], key.shape[2])
    assert all(stride % 8 == 0 for stride in mask.stride()[:3])
    assert all(own.stride(3) == 1 for own in (query, key, value, mask))
    on_meta = (own.to("meta") for own in (query, key, value, mask))
    shapes = _EFFICIENT(*on_meta, with_log_sum, scale=scale)
    output, log_sum = (torch.empty_strided(own.shape, own.stride(), dtype=own.dtype) for own in shapes[:2])
    scores = query.float() @ key.float().mT * scale + mask
    log_sum.fill_(torch.inf)[..., : query.shape[2]] = scores.logsumexp(-1)
    return output.copy_(scores.softmax(-1) @ value.float()), log_sum, None, None


def with_card(monkeypatch, capability=(9, 0)):
    """Replaces what torch says of the machine, so that it seems to have one GPU of 80 GB."""
    memory = 80 * 10**9
    card = SimpleNamespace(name="Fake", total_memory=memory, memory_clock_rate=2_619_000, memory_bus_width=5120)
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": capability}
    answers |= {"get_device_properties": card, "mem_get_info": (memory, memory), "is_bf16_supported": True}
    answers |= dict.fromkeys(("memory_reserved", "max_memory_reserved", "max_memory_allocated"), 0)
    answers |= {"is_current_stream_capturing": False}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)  # whose stream Adam asks for
    with_graphs(monkeypatch, _SYNCS)


class Wait(NamedTuple):
    """A call that returns only once the GPU has done all that is queued."""

    kind: Literal["read", "upload"]  # of a value from the device, or of a tensor to it
    caller: str
    layers: int  # of those that are watched, that had begun by then


class FakeCuda(TorchFunctionMode):
    """Within it, tensors can be put on `cuda:N`, and a call that mixes devices raises as it would there."""

    def __init__(self):
        super().__init__()
        self._waits, self._layers, self._in_backward = None, 0, False
        _SYNCS.gpu = self

    @contextmanager
    def recording(self, layers):
        """Yields a list that fills with each `Wait`."""

        def count(*_):
            self._layers += 1

        self._waits, self._layers = [], 0
        hooks = [layer.register_forward_pre_hook(count) for layer in layers]
        try:
            yield self._waits
        finally:
            self._waits = None
            for hook in hooks:
                hook.remove()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _PROPERTIES:
            return function(*args) if (device := device_of(args[0])) == CPU else _PROPERTIES[function](device)
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "pin_memory":
            _storage(pinned := args[0].clone()).fake_pinned = True
            return pinned
        if name in _UNCHECKED:
            return function(*args, **kwargs)
        if name == "backward":
            with patch("torch.autograd._engine_run_backward", self._run_backward):
                return function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) in (Tensor, torch.nn.Parameter)]
        args, named = _take_device(name, args, kwargs)
        source = device_of(args[1 if name == "copy_" else 0]) if args and isinstance(args[0], Tensor) else CPU
        device = named or _common_device(name, tensors, may_mix=self._in_backward)
        if source != CPU and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {source} device type tensor to numpy")
        if source != CPU and (name == "tolist" or device == CPU):
            self.note("read")
        elif device != CPU and _uploads(name, args, source) and not _is_asynchronous(args, kwargs):
            self.note("upload")
        if name == "histc":  # of integers, which only CUDA counts
            args = (args[0].float(), *args[1:])

        function = _efficient_attention if function is _EFFICIENT else function
        if (self._waits is not None or _SYNCS.mode != "default") and device != CPU:
            with _Waits(self):
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        if named and isinstance(result, Tensor) and any(_shares_memory(result, own, named) for own in tensors):
            result = result.clone()
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)) if device != CPU else ():
            _storage(tensor).fake_device = device
        return result

    def _run_backward(self, *arguments, **options):
        """Within the mode, so that what is computed again takes the same branches. Autograd's tensors bear no mark."""
        self._in_backward = True
        try:
            with self:
                return _engine_run_backward(*arguments, **options)
        finally:
            self._in_backward = False

    def note(self, kind):
        _SYNCS.report()
        if self._waits is not None:
            self._waits.append(Wait(kind, _caller(), self._layers))


class _Waits(TorchDispatchMode):
    """Notes the operators whose result, or its shape, the host can know only once the device has caught up."""

    def __init__(self, owner):
        super().__init__()
        self._owner = owner

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name in ("index", "index_put", "index_put_"):
            masks = [index for index in args[1] if index is not None and index.dtype == torch.bool]
            is_fill = name != "index" and len(masks) == 1 and args[2].dim() == 0  # which becomes `masked_fill_`
            waits = not is_fill and any(device_of(mask) != CPU for mask in masks)
        elif name == "_local_scalar_dense":
            waits = device_of(args[0]) != CPU
        else:
            tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
            waits = not tags.isdisjoint(operator.tags) and kwargs.get("output_size") is None
        if waits:
            self._owner.note("read")
        return operator(*args, **kwargs)


def _take_device(name, args, kwargs):
    """The arguments with the CPU in place of a device that they name, and that device."""
    named = None
    if name == "cpu":
        named = CPU
    elif name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], Tensor):
        named = device_of(args[1])
    elif name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
        named = torch.device(args[1])
        args = (args[0], CPU, *args[2:]) if named.type == "cuda" else args
    elif kwargs.get("device") is not None:
        named = torch.device(kwargs["device"])
        kwargs["device"] = CPU if named.type == "cuda" else named
    if named is not None and named.type == "cuda":
        return args, torch.device("cuda", named.index or 0)
    return args, named and CPU


def _common_device(name, tensors, may_mix):
    if name == "copy_":
        return device_of(tensors[0])
    # A single number on the host goes along with any call, but for a join.
    placed = [own for own in tensors if own.dim() or device_of(own) != CPU or name == "stack"]
    if may_mix or (name in _INDEXING and device_of(tensors[0]) != CPU):
        placed = [own for own in placed if device_of(own) != CPU]
    if len(devices := {device_of(tensor) for tensor in placed}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device in {name}, but found {devices}")
    return devices.pop() if devices else CPU


def _uploads(name, args, source):
    if name in _INDEXING:
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return any(isinstance(own, list) or (isinstance(own, Tensor) and device_of(own) == CPU) for own in indices)
    return name == "new_tensor" or (source == CPU and name in ("to", "type_as", "copy_", "tensor", "as_tensor"))


def _is_asynchronous(args, kwargs):
    return kwargs.get("non_blocking") and getattr(_storage(args[0]), "fake_pinned", False)


def _shares_memory(result, given, device):
    return device_of(given) != device and _storage(result) is _storage(given)


def _caller():
    """The innermost function of mmrl, and after it the library's if the call is there."""
    frame, inner = sys._getframe(), None
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        if inner is None and any(f"/{library}/" in frame.f_code.co_filename for library in ("transformers", "peft")):
            inner = frame.f_code.co_name
        frame = frame.f_back
    own = frame.f_code.co_qualname.partition(".<locals>")[0] if frame else "outside mmrl"
    return f"{own} > {inner}" if inner else own
