"""Builds a rank's part of a GPTModel from describe.py's account. For the judge's children only."""

import math
from dataclasses import replace
from functools import partial

import torch
from megatron.core import parallel_state as mpu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.transformer import MLATransformerConfig, ModuleSpec, TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch.nn import functional

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "tanh_gelu": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": quick_gelu,
    "xielu": None,  # a module for each layer; see _add_xielu
}


def config_of(split, **settings):
    # GPTModel looks for these on its config, which has no such fields.
    yarn = {key: settings.pop(key) for key in list(settings) if key.startswith("yarn_")}
    kind = MLATransformerConfig if settings.get("multi_latent_attention") else TransformerConfig
    config = kind(
        **settings,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        perform_initialization=False,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=split.tp,
        pipeline_model_parallel_size=split.pp,
        expert_model_parallel_size=split.ep,
        expert_tensor_parallel_size=split.etp,
        virtual_pipeline_model_parallel_size=split.vpp if split.vpp > 1 else None,
        num_layers_in_first_pipeline_stage=split.first_stage_layers,
        num_layers_in_last_pipeline_stage=split.last_stage_layers,
        pipeline_model_parallel_layout=split.pipeline,
    )
    vars(config).update(yarn)
    return config


def blank(model):
    """A weight that is never loaded cannot pass."""
    for tensor in model.state_dict().values():
        if torch.is_tensor(tensor) and tensor.is_floating_point():
            tensor.fill_(math.nan)
    return model.eval()


def padded_vocab(spec, split):
    return math.ceil(spec["vocab"] / (128 * split.tp)) * 128 * split.tp


def _local_layers(config, vp_stage):
    """The stock local specs. There is none for a delta net, so that one is put together here."""
    block = gpt_layer_specs.get_gpt_decoder_block_spec(
        config, False, config.normalization, vp_stage=vp_stage
    )
    if config.linear_attention_freq:
        first = get_transformer_layer_offset(config, vp_stage)
        linear = config.linear_attention_freq[first : first + len(block.layer_specs)]
        block.layer_specs = list(map(_beside_delta_nets, block.layer_specs, linear))
    return block


def _beside_delta_nets(layer, is_linear):
    parts = replace(layer.submodules, sharded_state_dict_keys_map={})
    if is_linear:
        own = parts.self_attention.submodules
        net = GatedDeltaNetSubmodules(
            in_proj=own.linear_qkv, out_norm=own.q_layernorm, out_proj=own.linear_proj
        )
        parts.self_attention = ModuleSpec(GatedDeltaNet, submodules=net)
    return replace(layer, submodules=parts)


def _te_layers(config, vp_stage):
    if config.linear_attention_freq:
        return variants.get_transformer_block_with_experimental_attention_variant_spec(
            config, vp_stage
        )
    return gpt_layer_specs.get_gpt_decoder_block_spec(config, True, vp_stage=vp_stage)


def _mtp(config, block, te, vp_stage):
    if not config.mtp_num_layers:
        return None
    if not block.layer_specs:  # a stage with no other layer, as Megatron-LM builds it
        stock = gpt_layer_specs.get_gpt_layer_local_spec
        if te:
            stock = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec
        block = stock(
            config.num_moe_experts,
            config.moe_grouped_gemm,
            config.qk_layernorm,
            config.multi_latent_attention,
        )
    return gpt_layer_specs.get_gpt_mtp_block_spec(config, block, te, vp_stage)


class ScoreHead(torch.nn.Linear):
    """What Megatron-Bridge, slime and verl put in the output layer's place."""

    def forward(self, hidden, **_):
        return super().forward(hidden), None


def _add_gemma_parts(model, local_base):
    """Megatron has no setting for these three, so their arithmetic is ours."""
    config, norm = model.config, model.decoder.submodules.layer_norm
    rotary = RotaryEmbedding(
        config.kv_channels, 1.0, rotary_base=local_base, use_cpu_initialization=True
    )

    def with_local_base(_, arguments, settings):
        return arguments, settings | {"rotary_pos_emb": rotary(len(arguments[0]))}

    if model.pre_process:
        model.embedding.register_forward_hook(lambda _, __, out: out * config.hidden_size**0.5)
    for layer in model.decoder.layers:
        for linear in (layer.self_attention.linear_proj, layer.mlp.linear_fc2):
            linear.post_layernorm = norm(config, config.hidden_size, config.layernorm_epsilon)
            linear.register_forward_hook(lambda own, _, out: (own.post_layernorm(out[0]), None))
        if config.window_attn_skip_freq[layer.layer_number - 1]:
            layer.self_attention.register_forward_pre_hook(with_local_base, with_kwargs=True)


def _add_xielu(model):
    """Megatron has no xIELU, so each MLP gets transformers' module, made shardable."""
    from transformers.activations import XIELUActivation

    class Xielu(XIELUActivation):
        sharded_state_dict = MegatronModule.sharded_state_dict
        tp_group = mpu.get_tensor_model_parallel_group()

    for layer in model.decoder.layers:
        layer.mlp.activation_func = Xielu(dtype=torch.float32)


def build(spec, split, grouped=False, te=False):
    """This rank's models, by their key in a checkpoint."""
    settings = spec["config"] | {"moe_grouped_gemm": grouped}
    settings["activation_func"] = ACTIVATIONS[settings["activation_func"]]
    if "linear_attention_freq" in settings and not te:
        settings["deterministic_mode"] = True  # which chooses Megatron's own torch recurrence
    config = config_of(split, **settings)
    chunks = {}
    for chunk in range(split.vpp):
        stage = chunk * split.pp + mpu.get_pipeline_model_parallel_rank()
        vp_stage = chunk if split.vpp > 1 else None
        block = (_te_layers if te else _local_layers)(config, vp_stage)
        model = GPTModel(
            config,
            block,
            mtp_block_spec=_mtp(config, block, te, vp_stage),
            vocab_size=padded_vocab(spec, split),
            pre_process=stage == 0,
            post_process=stage == split.pp * split.vpp - 1,
            parallel_output=False,
            vp_stage=vp_stage,
            **spec["model"],
        )
        if "gemma" in spec:
            _add_gemma_parts(model, **spec["gemma"])
        if spec["config"]["activation_func"] == "xielu":
            _add_xielu(model)
        if "score" in spec and model.post_process:
            model.output_layer = ScoreHead(config.hidden_size, **spec["score"])
        chunks[f"model{chunk}" if split.vpp > 1 else "model"] = blank(model)
    return chunks
