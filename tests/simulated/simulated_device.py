"""A second device, "sim", for a torch that has only a CPU. It has two cards, sim:0 and sim:1.

    simulated_device.install()
    model = model.bfloat16().to("sim")
    with simulated_device.counting() as counts:
        hookscope.extract(model, prompts)
    counts.launches, counts.waits

Its tensors lie in the host's memory under another label, and each operation runs the CPU's kernel, so the numbers are
real. It keeps CUDA's rules for mixing devices, and runs out of memory. It counts launches, which are the operations
that are no views, and waits, which are the points at which CUDA would stop the host until the device has caught up.

It cannot show time, which kernel CUDA picks, rounding that depends on a shape, fragmented memory, races between streams
or NCCL. Once installed it is the process's accelerator for good, so it needs a process of its own.
"""

import ctypes
import functools
import gc
import os
import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "sim"
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
# The host needs a value, or the size of the result.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"}
# Python hands these a number where their schema has a tensor, and a call from Python does not wrap it again.
_UNWRAPPING = ("bitwise", "remainder", "fmod", "logical", "pow", "max", "min")
_WITHOUT_CPU_KERNEL = ("aten::copy_", "aten::convolution", "aten::convolution_backward")


def missing_api():
    """The private functions of torch that the device rests on, and that this version lacks."""
    needed = [(backend_registration, "_setup_privateuseone_for_python_backend"), (torch._C, "_from_dlpack")]
    needed += [(torch._C, "_dispatch_get_all_op_names"), (torch.accelerator, "get_memory_info")]
    return [name for owner, name in needed if not hasattr(owner, name)]


@dataclass
class Counts:
    launches: int = 0
    waits: Counter = field(default_factory=Counter)  # by the cause and the line that waited
    bytes_to_host: int = 0
    caches_emptied: int = 0
    attention: Counter = field(default_factory=Counter)  # calls of the fused kernel, as `Attention`s
    uploads: Counter = field(default_factory=Counter)  # bytes, by whether they were pinned and on a side stream


@dataclass(frozen=True)
class Attention:
    kind: str  # "causal", "lower right", "mask" or "plain"
    query: tuple
    keys: int
    allows_cudnn: bool


class _ThreadState(threading.local):
    in_fused_kernel = False
    on_side_stream = False


_counts, _thread = Counts(), _ThreadState()


@contextmanager
def counting():
    """Count what all threads do on the device within."""
    global _counts
    _counts = Counts()
    try:
        yield _counts
    finally:
        _counts = Counts()


def _wait(cause):
    frame = sys._getframe()
    while frame and not {"hookscope", "transformers", "accelerate"} & {*Path(frame.f_code.co_filename).parts[-4:-1]}:
        frame = frame.f_back
    if not _thread.in_fused_kernel:
        _counts.waits[cause, frame and f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1


def _launch():
    _counts.launches += not _thread.in_fused_kernel


# Memory


class Memory:
    """The bytes that each card holds. `capacity` is one card's."""

    def __init__(self):
        self.capacity, self.used, self.peak, self.failures = 80 << 30, Counter(), 0, 0
        self.pinned = set()  # the addresses of host memory

    def allocate(self, tensor):
        storage, card = tensor.untyped_storage(), tensor.device.index
        if self.used[card] + storage.nbytes() > self.capacity:
            self.failures += 1
            raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {storage.nbytes():,} bytes.")
        self.used[card] += storage.nbytes()
        self.peak = max(self.peak, self.used[card])
        weakref.finalize(storage, self.used.subtract, {card: storage.nbytes()})
        return tensor

    def free_and_total(self, device=None):
        card = device if isinstance(device, int) else torch.device(device or NAME).index
        return max(0, self.capacity - self.used[card or 0]), self.capacity

    def pin(self, tensor, device=None):
        pinned = tensor.clone()
        self.pinned.add(address := pinned.untyped_storage().data_ptr())
        weakref.finalize(pinned.untyped_storage(), self.pinned.discard, address)
        return pinned


memory = Memory()


@contextmanager
def room_for(size):
    """Within, the first card has only so many more bytes."""
    gc.collect()
    before, memory.capacity, memory.failures = memory.capacity, memory.used[0] + size, 0
    try:
        yield memory
    finally:
        memory.capacity = before


# Operations

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(tensor, kind, card=0):
    """The same memory as a tensor of another device. In DLPack's struct, the device follows the data's address."""
    capsule = torch._C._to_dlpack(tensor)
    (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)[:] = kind, card
    return torch._C._from_dlpack(capsule)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_host(value):
    return _relabelled(value, _DLPACK_CPU) if _is_ours(value) else value


def _require_one_device(operation, values):
    """As on CUDA, a single number may stay on the host."""
    devices = {one.device for one in values if isinstance(one, torch.Tensor) and not (one.is_cpu and one.ndim == 0)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {devices}")


def _as_on_cpu(operation, *args, **kwargs):
    """For operations that touch no data."""
    return operation.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def _pointed_at(tensor, new):
    _as_on_cpu(
        torch.ops.aten.set_.source_Storage_storage_offset, tensor, new.untyped_storage(), 0, new.shape, new.stride()
    )
    return tensor


def _copy(target, source, non_blocking=False):
    """A copy from the host waits unless it is asked not to, and its memory is pinned."""
    if target.is_meta:
        return target
    source = torch.as_tensor(source)
    if target.is_cpu:
        _wait("to host")
        _counts.bytes_to_host += 0 if _thread.in_fused_kernel else source.nbytes
    elif source.is_cpu:
        pinned = non_blocking and source.untyped_storage().data_ptr() in memory.pinned
        _counts.uploads[pinned, _thread.on_side_stream] += 0 if _thread.in_fused_kernel else source.nbytes
        if not pinned:
            _wait("from host")
    _launch()
    _on_host(target).copy_(_on_host(source))
    return target


def _run(operation, *args, **kwargs):
    name = operation._schema.name.removeprefix("aten::")
    if name in _VIEWS:
        return _as_on_cpu(operation, *args, **kwargs)
    if name == "copy_":
        return _copy(*args, **kwargs)
    if name == "resize_":
        return _pointed_at(args[0], args[0].new_empty(args[1]))
    if name == "histc" and not args[0].is_floating_point():  # which only CUDA takes
        return _run(operation, args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if name.startswith(_UNWRAPPING):
        args = [
            torch.as_tensor(one, device="cpu") if str(wanted.type) == "Tensor" and not _is_ours(one) else one
            for one, wanted in zip(args, operation._schema.arguments)
        ]
    given = tree_leaves((args, kwargs))
    if name in ("index", "_index_put_impl_"):  # whose indices may be on the host
        indices = [one for one in args[1] if one is not None]
        given = [one for one in given if not any(one is index and index.is_cpu for index in indices)]
        if any(one.is_cpu or one.dtype == torch.bool for one in indices):
            _wait("index")
    _require_one_device(operation, given)
    if name in _WAITING:
        _wait(name)
    if not name.startswith("empty"):
        _launch()
    device = kwargs.get("device") or next(one.device for one in given if _is_ours(one))
    return _by_cpu_kernel(operation, args, kwargs, device.index or 0)


def _by_cpu_kernel(operation, args, kwargs, card):
    arguments = {}  # by the id of what the kernel gets in their place, which it may also return

    def to_host(value):
        if not _is_ours(value):
            return value
        # An empty `out=` has to grow, which relabelled memory cannot.
        stand_in = _on_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype, device="cpu")
        arguments[id(stand_in)] = value, stand_in
        return stand_in

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        argument, _ = arguments.get(id(value), (None, None))
        if argument is not None and argument.shape == value.shape:
            return argument
        new = memory.allocate(_relabelled(value, _DLPACK_EXTENSION, card))
        return new if argument is None else _pointed_at(argument, new)

    kwargs = tree_map(to_host, kwargs) | ({"device": torch.device("cpu")} if "device" in kwargs else {})
    try:
        return tree_map(to_device, operation(*tree_map(to_host, args), **kwargs))
    finally:
        arguments.clear()  # a cycle in tree_map would hold them until the collector runs


def _fused_attention(plain, query, key, value, attn_mask=None, **more):
    """`scaled_dot_product_attention` as one launch that holds no scores."""
    from torch.nn.attention.bias import CausalBias

    if not _is_ours(query):
        return plain(query, key, value, attn_mask, **more)
    kind = "causal" if more.get("is_causal") else "plain" if attn_mask is None else "mask"
    if isinstance(attn_mask, CausalBias):
        kind, attn_mask = "causal" if query.shape[2] == key.shape[2] else "lower right", attn_mask._materialize()
    else:
        _require_one_device("attention", [query, key, value, attn_mask])
    _launch()
    _counts.attention[Attention(kind, tuple(query.shape), key.shape[2], torch.backends.cuda.cudnn_sdp_enabled())] += 1
    _thread.in_fused_kernel = True
    try:
        return plain(*(one if one is None else one.cpu() for one in (query, key, value, attn_mask)), **more).to(query)
    finally:
        _thread.in_fused_kernel = False


# What torch and other libraries ask of a device


class _Stream:
    """Work is done at once, so a stream is only a label, and an event has always happened."""

    def __init__(self, device=None):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        if not _thread.on_side_stream:
            _wait("synchronize")


def _backend():
    class Backend(backend_registration._DummyBackendModule):
        Stream = current_stream = _Stream
        mem_get_info = memory.free_and_total

        def device_count(self):
            return 2

        def get_amp_supported_dtype(self):
            return [torch.float16, torch.bfloat16]

        def empty_cache(self):
            _counts.caches_emptied += 1

        @contextmanager
        def stream(self, _stream):
            _thread.on_side_stream = True
            try:
                yield
            finally:
                _thread.on_side_stream = False

    return Backend()


def _in_this_thread(differentiate):
    """Autograd's own threads serve only one such device, and may keep the process from ending."""

    @functools.wraps(differentiate)
    def wrapper(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return differentiate(*args, **kwargs)

    return wrapper


@functools.cache
def install():
    """Register the device. It gives the library of its operations, which must stay alive."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # the package `kernels` knows no such device
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend := _backend())
    library = torch.library.Library("aten", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        is_aten, (name, _, overload) = full_name.startswith("aten::"), full_name[6:].partition(".")
        if (
            full_name in _WITHOUT_CPU_KERNEL
            or is_aten
            and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        ):
            operation = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(full_name[6:], functools.partial(_run, operation), "PrivateUse1")

    functional, deepcopy = torch.nn.functional, torch.Tensor.__deepcopy__
    functional.scaled_dot_product_attention = functools.partial(
        _fused_attention, functional.scaled_dot_product_attention
    )
    torch.Tensor.__deepcopy__ = lambda self, memo: self.clone() if _is_ours(self) else deepcopy(self, memo)
    torch.Tensor.pin_memory = lambda self, device=None: memory.pin(self)
    torch.autograd.grad, torch.autograd.backward = map(_in_this_thread, (torch.autograd.grad, torch.autograd.backward))
    torch.accelerator.empty_cache, torch.accelerator.get_memory_info = backend.empty_cache, memory.free_and_total
    torch.accelerator.synchronize = lambda device=None: _wait("synchronize")
    _introduce_to_libraries()
    return library


def _introduce_to_libraries():
    import accelerate.utils.offload
    import safetensors

    from hookscope.engine.mixers import kernels

    # safetensors knows no such device. accelerate then moves the tensor itself.
    accelerate.utils.offload.safe_open = lambda path, framework, device: safetensors.safe_open(path, framework)
    kernels.is_fused = lambda query: _is_ours(query) and query.dtype != torch.float64 and not query.shape[-1] % 8
