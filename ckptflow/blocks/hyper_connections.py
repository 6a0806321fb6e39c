"""Manifold-constrained hyper-connections (mHC): several residual streams, mixed at each block."""

from collections.abc import Iterator

from ckptflow.model.block import Block, TensorSpec
from ckptflow.model.config import pick_settings
from ckptflow.model.mappings import Args, FoundBlock, HfMapping, MegatronMapping, refuse_args
from ckptflow.model.rule import ROWS, Rule
from ckptflow.model.settings import CountOrZero, Positive, Settings

EPSILON = 1e-6  # hc_eps, which Megatron fixes
_ALPHAS = ("alpha_pre", "alpha_post", "alpha_res")
# The name of each block's connection in DeepSeek's files, and in Megatron.
_MODULES = {"hc_attn": "self_attention_hyper_connection", "hc_ffn": "mlp_hyper_connection"}
_ARGS = {"hc_streams": "mhc_num_residual_streams", "hc_sinkhorn_iters": "mhc_sinkhorn_iterations"}
_SWITCH = {"enable_mhc_connections": True, "mhc_norm_eps_inside_sqrt": True}
HEAD_TENSORS = ("hc_head_fn", "hc_head_base", "hc_head_scale")


def _in_float32(*axes: str | int) -> TensorSpec:
    return TensorSpec(*axes, keeps_float32=True)


class _Streams(Block):
    hc_streams: CountOrZero = 0  # transformers' hc_mult

    @property
    def streams_size(self) -> int:
        return self.hc_streams * self.hidden_size


class _HyperConnectionsInMegatron(MegatronMapping["HyperConnections"]):
    def is_selected(self, args: Args) -> bool:
        return bool(args.get("enable_mhc_connections"))

    def read_args(self, args: Args) -> Settings:
        if not self.is_selected(args):
            return {}
        if not args.get("mhc_norm_eps_inside_sqrt"):
            refuse_args(args, "enable_mhc_connections", "mhc_norm_eps_inside_sqrt")
        if args.get("layernorm_epsilon", EPSILON) != EPSILON:
            refuse_args(args, "enable_mhc_connections", "layernorm_epsilon")
        return pick_settings(args, _ARGS)

    def measure(self, found: FoundBlock, measured: Settings) -> Settings:
        if not (hidden_size := measured.get("hidden_size")) or "streams_size" not in found.sizes:
            return measured
        return measured | {"hc_streams": found.sizes["streams_size"] // hidden_size}

    def unsupported_values(self, block: "HyperConnections") -> Iterator[str]:
        if block.norm_eps != EPSILON:  # Megatron's last mixing takes it for hc_eps too
            yield f"hyper-connections with rms_norm_eps={block.norm_eps:g}"


class HyperConnections(_Streams):
    """Those of one layer: around its attention, and around its MLP."""

    TITLE = "hyper-connections"
    TENSORS = {
        **{f"{name}_fn": _in_float32("num_mixes", "streams_size") for name in _MODULES},
        **{f"{name}_base": _in_float32("num_mixes") for name in _MODULES},
        **{f"{name}_{alpha}": _in_float32(1) for name in _MODULES for alpha in _ALPHAS},
    }
    hf = HfMapping(
        tensors={
            **{f"{name}_{part}": f"{name}_{part}" for name in _MODULES for part in ("fn", "base")},
            **{f"{name}_scale": tuple(f"{name}_{each}" for each in _ALPHAS) for name in _MODULES},
        },
        config={"hc_streams": "hc_mult", "hc_sinkhorn_iters": "hc_sinkhorn_iters"},
    )
    megatron = _HyperConnectionsInMegatron(
        tensors={
            f"{module}.{key}": f"{name}_{part}"
            for name, module in _MODULES.items()
            for key, part in (
                ("mapping_proj.weight", "fn"),
                ("bias", "base"),
                *zip(_ALPHAS, _ALPHAS, strict=True),
            )
        },
        marker="mlp_hyper_connection.mapping_proj.weight",
        args=_ARGS,
        switch=_SWITCH,
        other_args=("mhc_learned_output_contract",),  # its tensors show it
        flags=(*_SWITCH, *_ARGS.values()),
    )

    norm_eps: Positive
    hc_sinkhorn_iters: CountOrZero = 0

    @property
    def num_mixes(self) -> int:
        """One into the block and one out of it for each stream, and one between each two."""
        return (2 + self.hc_streams) * self.hc_streams

    def check(self) -> None:
        self.require("hc_streams", "hc_sinkhorn_iters")


class HyperHead(_Streams):
    """Mixes the streams into one, before the final norm."""

    TITLE = "hyper-connections"
    TENSORS = {
        "hc_head_fn": _in_float32("hc_streams", "streams_size"),
        "hc_head_base": _in_float32("hc_streams"),
        "hc_head_scale": _in_float32(1),
    }
    hf = HfMapping(tensors={name: name for name in HEAD_TENSORS})
    megatron = MegatronMapping(tensors={f"decoder.{name}": name for name in HEAD_TENSORS})


class HyperMtpProjection(_Streams):
    """An MTP layer's own tensors. It projects each stream and the embedding apart."""

    TITLE = "MTP projection"
    TENSORS = {
        "mtp_embed_norm": TensorSpec("hidden_size"),
        "mtp_hidden_norm": TensorSpec("hidden_size"),
        "mtp_embed_proj": TensorSpec("hidden_size", "hidden_size", never_quantized=True),
        "mtp_hidden_proj": TensorSpec("hidden_size", "hidden_size", never_quantized=True),
        "mtp_final_norm": TensorSpec("hidden_size"),
        **HyperHead.TENSORS,
    }
    megatron = MegatronMapping(
        tensors={
            "enorm.weight": "mtp_embed_norm",
            "hnorm.weight": "mtp_hidden_norm",
            "e_proj.weight": Rule("mtp_embed_proj", ROWS),
            "h_proj.weight": Rule("mtp_hidden_proj", ROWS),
            "final_layernorm.weight": "mtp_final_norm",
            **{name: name for name in HEAD_TENSORS},
        },
        te_modules=("enorm", "hnorm", "e_proj", "h_proj"),
    )
