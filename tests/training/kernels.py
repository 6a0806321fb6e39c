"""The arithmetic of Transformer Engine's, fla's and mamba-ssm's GPU kernels, in plain torch.

Their constructors, parameters and state dicts stay their own, and so does the unfused attention.
"""

import importlib

import torch
from torch.nn import functional


@torch.no_grad()
def _adam(_size, _skip, lists, rate, beta1, beta2, epsilon, step, _mode, _debias, decay):
    gradients, weights, means, variances = lists
    for gradient, weight, mean, variance in zip(gradients, weights, means, variances, strict=True):
        mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
        variance.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = variance.div(1 - beta2**step).sqrt_().add_(epsilon)
        weight.mul_(1 - rate * decay).addcdiv_(mean, spread, value=-rate / (1 - beta1**step))


@torch.no_grad()
def _scale(_size, _skip, lists, factor):
    for tensor, scaled in zip(lists[0], lists[1], strict=True):
        scaled.copy_(tensor).mul_(factor)


@torch.no_grad()
def _l2_norm(_size, _skip, lists, _per_tensor=False):
    each = torch.tensor([torch.linalg.vector_norm(t, dtype=torch.float32) for t in lists[0]])
    return torch.linalg.vector_norm(each, dim=0, keepdim=True), each


OPTIMIZER_KERNELS = {
    "multi_tensor_adam": _adam,
    "multi_tensor_l2norm": _l2_norm,
    "multi_tensor_scale": _scale,
    "multi_tensor_scale_tensor": _scale,
}


def _normalize(module, hidden, weight, bias):
    """Only a LayerNorm has a bias, and only it subtracts the mean."""
    values = hidden.float()
    if bias is not None:
        values = values - values.mean(-1, keepdim=True)
    values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + module.eps)
    values = values * (1 + weight.float() if module.zero_centered_gamma else weight)
    return (values if bias is None else values + bias).to(hidden.dtype)


def _norm(module, hidden):
    return _normalize(module, hidden, module.weight, getattr(module, "bias", None))


def _linear(module, hidden, **_):
    from megatron.core import tensor_parallel

    if module.sequence_parallel:
        share = tensor_parallel.gather_from_sequence_parallel_region
        add_up = tensor_parallel.reduce_scatter_to_sequence_parallel_region
    else:
        share = tensor_parallel.copy_to_tensor_model_parallel_region
        add_up = tensor_parallel.reduce_from_tensor_model_parallel_region
    is_split = module.tp_size > 1
    if is_split and module.parallel_mode == "column":
        hidden = share(hidden, group=module.tp_group)
    # A GPU accumulates in float32 too, and most CPUs are slow in bfloat16.
    output = (hidden.float() @ module.weight.float().T).to(hidden.dtype)
    if is_split and module.parallel_mode == "row":
        output = add_up(output, group=module.tp_group)
    if module.apply_bias:
        output = output + module.bias
    return (output, module.bias) if module.return_bias else output


def _norm_and_linear(module, hidden, **_):
    normalized = _normalize(module, hidden, module.layer_norm_weight, module.layer_norm_bias)
    return _linear(module, normalized)


def _grouped_linear(module, hidden, tokens_per_expert, **_):
    outputs, biases = [], module._get_bias_tensors()
    for expert, tokens in enumerate(hidden.split(list(map(int, tokens_per_expert)))):
        output = tokens @ getattr(module, f"weight{expert}").T
        outputs.append(output + biases[expert] if module.apply_bias else output)
    return (torch.cat(outputs), biases) if module.return_bias else torch.cat(outputs)


def _attention(module, query, key, value, mask, attn_mask_type=None, **options):
    if query.ndim == 3:  # packed images, of which the tests have one
        assert len(options["cu_seqlens_q"]) == 2
        heads = (each[:, None] for each in (query, key, value))
        return _attention(module, *heads, None, "no_mask")[:, 0]
    backend, sinks = module.unfused_attention, module.softmax_offset
    backend.scale_mask_softmax.scaled_masked_softmax_fusion_type = 0
    settings = {
        "qkv_layout": "sbhd_sbhd_sbhd",
        "attn_mask_type": attn_mask_type or module.attn_mask_type,
        "attention_mask": mask,
        "window_size": module.window_size,
        "softmax_offset": None if sinks is None else sinks[None, :, None, None],
    }
    if (bias := options.get("core_attention_bias")) is not None:
        settings |= {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    # The GPU's kernels keep the scores in float32 too.
    return backend({}, query.float(), key.float(), value.float(), **settings).to(query.dtype)


def _short_convolution(x, weight, bias, **_):
    """``x`` is batch by time by channels, and no output sees a later position."""
    channels, width = weight.shape
    mixed = functional.conv1d(
        x.transpose(1, 2), weight.unsqueeze(1), bias, padding=width - 1, groups=channels
    )
    return functional.silu(mixed[..., : x.shape[1]]).transpose(1, 2), None


def _unit_length(x):
    return x / torch.sqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _delta_rule(*arguments, **settings):
    own = importlib.import_module("megatron.core.ssm.gated_delta_net")
    return own.torch_chunk_gated_delta_rule(*arguments, **settings)


class _GroupedRmsNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, norm_before_gate, **placement):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(size, **placement))

    def forward(self, hidden):
        groups = hidden.unflatten(-1, (-1, self.group_size))
        return (
            functional.rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2) * self.weight
        )


def _mamba(projected, filters, bias, step_bias, rate, *, D, headdim, ngroups, **_):
    """The convolution, the scan in its attention-like form, and the gate."""
    heads, length = len(rate), projected.shape[1]
    gate, mixed, step = projected.split([heads * headdim, len(filters), heads], dim=-1)
    mixed, _ = _short_convolution(mixed, filters, bias)
    x = mixed[..., : heads * headdim].unflatten(-1, (heads, headdim))
    states = mixed[..., heads * headdim :].unflatten(-1, (2, ngroups, -1))
    b, c = states.repeat_interleave(heads // ngroups, dim=-2).unbind(2)
    step = functional.softplus(step + step_bias)
    total = (step * rate).cumsum(1)
    is_later = torch.ones(length, length).triu(1).bool()[..., None]
    decay = (total[:, :, None] - total[:, None]).masked_fill(is_later, -torch.inf).exp()
    weights = torch.einsum("bqhs,bkhs->bqkh", c, b) * decay * step[:, None]
    result = torch.einsum("bqkh,bkhd->bqhd", weights, x) + D[:, None] * x
    return result.flatten(-2) * functional.silu(gate)


def supply_forward_passes():
    """Call it once Transformer Engine is imported, and before Megatron is."""
    engine = importlib.import_module("transformer_engine.pytorch")
    engine.RMSNorm.forward = engine.LayerNorm.forward = _norm
    engine.Linear.forward = _linear
    engine.LayerNormLinear.forward = _norm_and_linear
    engine.GroupedLinear.forward = _grouped_linear
    engine.DotProductAttention.forward = _attention
    importlib.import_module("fla.modules.convolution").causal_conv1d = _short_convolution
    importlib.import_module("mamba_ssm.ops.triton.layernorm_gated").RMSNorm = _GroupedRmsNorm
    scans = importlib.import_module("mamba_ssm.ops.triton.ssd_combined")
    scans.mamba_split_conv1d_scan_combined = _mamba
    importlib.import_module("fla.modules.l2norm").l2norm = _unit_length
    importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule = _delta_rule
