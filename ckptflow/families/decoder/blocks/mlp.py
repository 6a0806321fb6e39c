"""MLPs, dense or as experts."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from ckptflow.base import limits
from ckptflow.families.base import Kind, Positive, Repeats, RepeatsOrZero, Size, SizeOrZero, kinds
from ckptflow.families.decoder.blocks.trunk import LAYER, Trunk, norm

DENSE, EXPERTS = "D", "E"
_NORMS = norm(LAYER, "mlp_norm") | kinds(LAYER, {"mlp_post_norm": "hidden_size"}, "post_norms")
_EXPERT = LAYER + "experts.{expert}."


def _matrices(width: str, inputs: tuple[str, ...] = ("gate", "up")) -> dict[str, str]:
    return dict.fromkeys(inputs, f"{width} hidden_size") | {"down": f"hidden_size {width}"}


def _with_biases(prefix: str, matrices: dict[str, str], alias: str = "") -> dict[str, Kind]:
    biases = {f"{name}_bias": axes.split()[0] for name, axes in matrices.items()}
    return kinds(prefix, matrices, alias=alias) | kinds(prefix, biases, "mlp_bias", alias)


@dataclass(frozen=True, kw_only=True)
class Mlp(Trunk):
    ffn_size: Size  # of each expert, in a model that has them
    dense_ffn_size: SizeOrZero = 0  # of the dense layers among expert ones
    mlp_bias: bool = False  # the router's too
    mlp_activation: Literal["swiglu", "clamped_swiglu", "geglu", "gelu", "gelu_tanh"] = "swiglu"
    swiglu_limit: Positive = 7.0  # of the clamped one

    def divided(self) -> dict[str, int]:
        return {"MLP rows": self.dense_ffn_size or self.ffn_size}


class GatedMlp(Mlp):
    KINDS = _NORMS | _with_biases(LAYER, _matrices("ffn_size"))


class PlainMlp(Mlp):
    KINDS = _NORMS | _with_biases(LAYER, _matrices("ffn_size", ("up",)))

    def check(self) -> None:
        if self.mlp_activation not in ("gelu", "gelu_tanh"):
            raise ValueError("an MLP with no gate needs model.mlp_activation=gelu or gelu_tanh")


@dataclass(frozen=True, kw_only=True)
class Experts(Mlp):
    """Gated MLPs, of which a router chooses a few for each token, and maybe one that all get."""

    KINDS = {  # noqa: RUF012
        **_NORMS,
        **_with_biases(LAYER, {"router": "num_experts hidden_size"}),
        **kinds(LAYER, {"router_balance": "num_experts"}, "has_sigmoid_router"),
        **_with_biases(_EXPERT, _matrices("ffn_size"), alias="expert_"),
        **kinds(LAYER + "shared.", _matrices("shared_ffn_size"), "shared_ffn_size", "shared_"),
        **kinds(LAYER, {"shared_router": "one hidden_size"}, "shared_gate"),
    }

    num_experts: RepeatsOrZero = 0
    experts_per_token: RepeatsOrZero = 0
    normalize_router: bool = True  # whether the chosen experts' weights are scaled to sum to 1
    # A sigmoid router adds a balance to the scores, for the choice alone.
    router_score: Literal["softmax", "sigmoid"] = "softmax"
    router_scale: Positive = 1.0
    expert_groups: Repeats = 1
    chosen_groups: Repeats = 1
    shared_ffn_size: SizeOrZero = 0
    shared_gate: bool = False
    dense_layers: RepeatsOrZero = 0  # the first ones
    # For any other mixture: a letter for each layer, repeated to their number.
    mlp_pattern: Annotated[str, Meta(pattern=r"^[DE]*\Z", max_length=limits.REPEATS)] = ""

    @property
    def has_sigmoid_router(self) -> bool:
        return self.router_score == "sigmoid"

    @property
    def experts_ranking_a_group(self) -> int:
        """A group counts as the sum of its best few: two in DeepSeek-V3, and one in V2."""
        return 2 if self.has_sigmoid_router else 1

    def has_experts_at(self, layer: int) -> bool:
        layer = min(layer, self.num_layers - 1)  # MTP is like the last
        if self.mlp_pattern:
            return self.mlp_pattern[layer % len(self.mlp_pattern)] == EXPERTS
        return bool(self.num_experts) and layer >= self.dense_layers

    def check(self) -> None:
        if not 1 <= self.experts_per_token <= self.num_experts:
            raise ValueError(f"model.experts_per_token must be from 1 to {self.num_experts}")
        each, rest = divmod(self.num_experts, self.expert_groups)
        if rest or not self.experts_per_token / each <= self.chosen_groups <= self.expert_groups:
            raise ValueError(
                f"{self.chosen_groups} of {self.expert_groups} groups cannot be chosen"
            )
        if self.dense_layers or self.mlp_pattern:
            self.require("dense_ffn_size")
        if self.shared_gate:
            self.require("shared_ffn_size")

    def divided(self) -> dict[str, int]:
        """The experts themselves have a tensor-parallel size of their own."""
        return {"rows of the shared expert": self.shared_ffn_size} if self.shared_ffn_size else {}
