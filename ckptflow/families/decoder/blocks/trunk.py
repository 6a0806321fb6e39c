"""What lies around the layers."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ckptflow.families.base import (
    Kind,
    Length,
    Positive,
    Repeats,
    RepeatsOrZero,
    Size,
    SizeOrZero,
    kinds,
)

LAYER = "layers.{layer}."


def norm(prefix: str, name: str) -> dict[str, Kind]:
    bias = kinds(prefix, {f"{name}_bias": "hidden_size"}, "has_norm_bias")
    return kinds(prefix, {name: "hidden_size"}) | bias


class Block:
    KINDS: ClassVar[dict[str, Kind]]
    ROTATED: ClassVar[tuple[str, ...]] = ()  # the kinds whose rows have a rotary order

    def check(self) -> None:
        """Raise ValueError if the block's facts cannot be."""

    def divided(self) -> dict[str, int]:
        """What a tensor-parallel size must divide."""
        return {}

    def require(self, *settings: str) -> None:
        if lacking := [f"model.{name}" for name in settings if not getattr(self, name)]:
            raise ValueError(f"it needs source.base, or {', '.join(lacking)}")


@dataclass(frozen=True, kw_only=True)
class Trunk(Block):
    """The embedding, the last norm, and a head that gives either logits or a few scores."""

    KINDS = {  # noqa: RUF012
        **kinds("", {"embed": "vocab_size hidden_size"}),
        **kinds("", {"positions": "context_length hidden_size"}, "learned_positions"),
        **norm("", "final_norm"),
        **kinds("", {"head": "vocab_size hidden_size"}, "predicts_tokens"),
        **kinds("", {"score": "num_labels hidden_size"}, "num_labels"),
        **kinds("", {"score_bias": "num_labels"}, "score_bias"),
    }

    num_layers: Repeats
    hidden_size: Size
    vocab_size: Size
    model_type: str
    norm_eps: Positive
    context_length: Length
    tied_embeddings: bool = False
    # A zero-centred norm is an RMS norm that scales by 1 + its weight.
    norm_type: Literal["rms", "zero_centred", "layer"] = "rms"
    post_norms: bool = False  # a second norm, on each block's result
    parallel_residual: bool = False  # the MLP gets the attention's input, not its result
    learned_positions: bool = False  # in place of RoPE
    scaled_embeddings: bool = False  # by the root of the width
    num_labels: SizeOrZero = 0
    score_bias: bool = False
    scores_tokens: bool = False  # a value model scores each token, and a reward model the last

    @property
    def one(self) -> int:
        return 1

    @property
    def has_norm_bias(self) -> bool:
        return self.norm_type == "layer"

    @property
    def predicts_tokens(self) -> bool:
        return not self.num_labels

    def check(self) -> None:
        if self.score_bias or self.scores_tokens:
            self.require("num_labels")


@dataclass(frozen=True, kw_only=True)
class Mtp(Trunk):
    """Multi-token prediction: layers after the last, which each see one more token ahead."""

    KINDS = kinds(
        LAYER,
        {
            "mtp_embed_norm": "hidden_size",
            "mtp_hidden_norm": "hidden_size",
            "mtp_proj": "hidden_size mtp_input_size",
            "mtp_final_norm": "hidden_size",
        },
    )

    mtp_layers: RepeatsOrZero = 0
    mtp_repeats_vocabulary: bool = True  # DeepSeek's files hold the embedding and head again

    @property
    def mtp_input_size(self) -> int:
        return 2 * self.hidden_size

    def divided(self) -> dict[str, int]:
        return {"rows of the MTP projection": self.hidden_size}
