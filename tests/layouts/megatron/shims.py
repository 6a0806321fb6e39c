"""What megatron-core needs in order to run on a CPU. Only the judge's children import this."""

import contextlib
import multiprocessing
from functools import cache

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.ssm import gated_delta_net
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.torch_norm import WrappedTorchNorm


def point_cuda_at_cpu():
    """No arithmetic is replaced."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    for name in ("ones", "tensor", "zeros"):
        setattr(torch, name, _never_on_cuda(getattr(torch, name)))
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    vars(moe_utils).setdefault("te_general_gemm", None)
    with contextlib.suppress(ImportError):  # later releases have no GroupedMLP
        from megatron.core.transformer.moe import grouped_gemm_util

        grouped_gemm_util.grouped_gemm = object()  # it is loaded and saved, never run


def fork_the_queue_of_saves():
    """0.16 spawns a process for it, which takes seconds on every rank."""
    forking = multiprocessing.get_context("fork")
    with contextlib.suppress(ImportError):
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async._get_write_results_queue = cache(lambda: forking.Manager().Queue())


def _never_on_cuda(make):
    return lambda *sizes, device=None, **rest: make(
        *sizes, device=None if device == "cuda" else device, **rest
    )


class ZeroCentredNorm(torch.nn.RMSNorm):
    def forward(self, x):
        return torch.nn.functional.rms_norm(x, self.normalized_shape, 1 + self.weight, self.eps)


def cut_the_gate_as_the_queries():
    """With TP above the KV groups, 0.16 forgets to and fails. This is the slice that 0.21 takes."""
    apply = Attention._apply_output_gate

    def own_heads(self, output, gate):
        shares = gate.chunk(gate.numel() // output.numel(), dim=2)
        own = shares[parallel_state.get_tensor_model_parallel_rank() % len(shares)]
        return apply(self, output, own.contiguous())

    Attention._apply_output_gate = own_heads


def do_without_transformer_engine():
    """Lets local layers run the newer families. The arithmetic of two norms is then ours."""
    multi_latent_attention.HAVE_TE = False  # which it wrongly concludes that it has
    attention, norm = DotProductAttention.__init__, WrappedTorchNorm.__new__

    def ignoring_head_sizes(*arguments, k_channels=None, v_channels=None, **settings):
        attention(*arguments, **settings)

    def maybe_zero_centred(cls, config, hidden_size, eps=1e-5, **settings):
        if config.layernorm_zero_centered_gamma:
            return ZeroCentredNorm(hidden_size, eps)
        return norm(cls, config, hidden_size, eps, **settings)

    DotProductAttention.__init__ = ignoring_head_sizes
    WrappedTorchNorm.__new__ = maybe_zero_centred
    gated_delta_net.HAVE_FLA = True  # GPU kernels, which it does not use in deterministic mode
    gated_delta_net.l2norm = lambda x: x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()
