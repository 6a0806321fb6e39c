"""Makes the CPU pass for the GPU that Megatron's loop expects. It replaces no arithmetic."""

import multiprocessing
import sys
from functools import wraps
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.layouts.megatron import shims

_FACTORIES = (
    "arange", "as_tensor", "empty", "empty_like", "eye", "full", "full_like", "linspace", "ones",
    "ones_like", "rand", "randint", "randn", "randperm", "tensor", "zeros", "zeros_like",
)  # fmt: skip
_MEMORY_COUNTERS = (
    "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved",
    "device_memory_used",
)  # fmt: skip
_TorchDevice = torch.device


class _Idle:
    """A stream, an event or a profiler range. The CPU has nothing to wait for."""

    def __init__(self, *_, **__):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        return False

    def record_event(self, *_):
        return self

    record = wait = wait_event = wait_stream = synchronize = __init__


class _DeviceType(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _TorchDevice)


class _CpuDevice(metaclass=_DeviceType):
    def __new__(cls, kind, *index):
        return _TorchDevice("cpu") if _names_cuda(kind) else _TorchDevice(kind, *index)


def _names_cuda(value):
    return isinstance(value, str | _TorchDevice) and str(value).partition(":")[0] == "cuda"


def _returning(value):
    return lambda *_, **__: value


def _redirected(function):
    @wraps(function)
    def on_the_cpu(*arguments, pin_memory=False, **settings):
        arguments = ["cpu" if _names_cuda(each) else each for each in arguments]
        if _names_cuda(settings.get("device")):
            settings["device"] = "cpu"
        return function(*arguments, **settings)

    return on_the_cpu


def _has_a_gpu():
    """Megatron and Transformer Engine insist on one, while torch would try to use it."""
    caller = sys._getframe(1).f_globals["__name__"]
    return caller.partition(".")[0] in ("megatron", "transformer_engine")


def _describe_a_gpu():
    cuda = torch.cuda
    cuda.is_available = _has_a_gpu
    cuda.device_count = _returning(1)
    cuda.get_device_capability = _returning((9, 0))
    cuda.get_device_properties = _returning(
        SimpleNamespace(name="CPU", major=9, minor=0, total_memory=1 << 36, multi_processor_count=1)
    )
    cuda.is_current_stream_capturing = _returning(False)
    vars(cuda).update(dict.fromkeys(_MEMORY_COUNTERS, _returning(0)))
    cuda.set_device = cuda.empty_cache = cuda._lazy_init = _returning(None)
    torch.accelerator.memory.empty_host_cache = _returning(None)
    cuda.Stream = cuda.current_stream = cuda.default_stream = cuda.stream = _Idle
    cuda.Event = cuda.device = cuda.nvtx.range = cuda.nvtx.range_push = cuda.nvtx.range_pop = _Idle


def _keep_tensors_on_the_cpu():
    for name in _FACTORIES:
        setattr(torch, name, _redirected(getattr(torch, name)))
    torch.device = _CpuDevice
    torch.Tensor.to = _redirected(torch.Tensor.to)
    torch.Tensor.pin_memory = torch.Tensor.cuda
    torch.Tensor.record_stream = _returning(None)
    for name in ("FloatTensor", "HalfTensor", "BFloat16Tensor", "IntTensor", "LongTensor"):
        setattr(torch.cuda, name, getattr(torch, name))
    cpu_type = torch.Tensor.type

    def type_as_on_cuda(tensor, dtype=None):
        """The optimizer accepts parameters by this name."""
        if dtype is not None:
            return cpu_type(tensor, dtype)
        return "torch.cuda." + cpu_type(tensor).removeprefix("torch.")

    torch.Tensor.type = type_as_on_cuda


def _share_the_cpu_generator():
    from megatron.core.tensor_parallel import random

    def restore(state, *_, **__):
        torch.set_rng_state(state)

    torch.cuda.manual_seed = torch.default_generator.manual_seed
    random._set_cuda_rng_state = restore
    for module in (torch.cuda, torch.cuda.random, torch.cpu):
        module.get_rng_state = lambda *_, **__: torch.get_rng_state()
        module.set_rng_state = restore


def _accept_split_sizes_as_tensors():
    """Megatron turns them into lists only as it copies them from a GPU."""
    exchange = dist.all_to_all_single

    def all_to_all_single(output, source, output_split_sizes=None, input_split_sizes=None, **rest):
        received, sent = (
            None if sizes is None else [int(size) for size in sizes]
            for sizes in (output_split_sizes, input_split_sizes)
        )
        return exchange(output, source, received, sent, **rest)

    dist.all_to_all_single = all_to_all_single


def pretend_to_have_a_gpu():
    """Patches torch for good, so only a process that runs Megatron may call it."""
    from megatron.core.datasets import utils

    shims.point_cuda_at_cpu()
    _describe_a_gpu()
    _keep_tensors_on_the_cpu()
    _share_the_cpu_generator()
    _accept_split_sizes_as_tensors()
    torch.jit.script = lambda function: function  # it cannot compile the patched factories
    utils.compile_helpers = _returning(None)  # only Megatron's own datasets need them
    # A spawned checkpoint writer would lack these patches.
    torch.multiprocessing.get_context = _returning(multiprocessing.get_context("fork"))
