"""What the blocks of every vision encoder and projector share.

Their tensors' logical names are the keys that the model's publisher uses, since most training
stacks keep transformers' module as it is.
"""

from typing import Annotated, Literal

from msgspec import Meta

from ckptflow.base import limits
from ckptflow.model.block import Block, TensorSpec
from ckptflow.model.settings import Count, CountOrZero, PositiveOrZero, SizeOrZero

Numbers = Annotated[tuple[CountOrZero, ...], Meta(max_length=limits.REPEATS)]
TokenId = Annotated[int, Meta(ge=0, le=1 << 31)]


def linear(
    module: str, *axes: str | int, bias: bool | str = True, when: str = ""
) -> dict[str, TensorSpec]:
    """Return the tensors of a linear layer, a convolution or a norm, whose weight has these axes.

    ``bias`` says whether it has one, or names the setting that does.
    """
    tensors = {f"{module}.weight": TensorSpec(*axes, when=when)}
    if bias:
        tensors[f"{module}.bias"] = TensorSpec(axes[0], when=when if bias is True else bias)
    return tensors


def norm(module: str, size: str = "vision_hidden_size", bias: bool = True) -> dict[str, TensorSpec]:
    return linear(module, size, bias=bias)


def gated_mlp(module: str, size: str, ffn_size: str, bias: bool) -> dict[str, TensorSpec]:
    return {
        **linear(f"{module}.gate_proj", ffn_size, size, bias=bias),
        **linear(f"{module}.up_proj", ffn_size, size, bias=bias),
        **linear(f"{module}.down_proj", size, ffn_size, bias=bias),
    }


class VisionBlock(Block):
    """Its fields are the settings of any vision-language model. A family uses some of them."""

    TITLE = "vision encoder"

    vision_type: str = ""  # the model_type of the whole model
    vision_layers: CountOrZero = 0
    vision_hidden_size: SizeOrZero = 0
    vision_ffn_size: SizeOrZero = 0
    vision_heads: Count = 1
    vision_kv_heads: CountOrZero = 0
    vision_head_dim: SizeOrZero = 0
    vision_activation: str = ""  # by transformers' name
    vision_norm_eps: PositiveOrZero = 0.0
    vision_qkv_bias: bool = False
    vision_pooling_head: bool = False
    vision_clipped_linears: bool = False  # each has bounds for its input and its output
    vision_standardize: bool = False  # the encoder's output is shifted and scaled
    vision_window_size: SizeOrZero = 0  # in pixels
    vision_full_attention_layers: Numbers = ()  # those with no window

    # From pixels to patches
    vision_channels: SizeOrZero = 0
    vision_image_size: SizeOrZero = 0
    vision_patch_size: Count = 1
    vision_temporal_patch_size: CountOrZero = 0

    # The positions of patches
    vision_rope_theta: PositiveOrZero = 0.0
    vision_positions: SizeOrZero = 0
    vision_position_rows: SizeOrZero = 0
    vision_position_columns: SizeOrZero = 0
    vision_position_frames: SizeOrZero = 0

    # From patches to tokens
    vision_merge_size: CountOrZero = 0
    vision_merge_kernel: Numbers = ()
    vision_out_size: SizeOrZero = 0
    projector_norm_eps: PositiveOrZero = 0.0
    tokens_per_image: SizeOrZero = 0
    deepstack_layers: Numbers = ()  # the nth one's output is added after text layer n

    # An audio encoder beside it
    audio_layers: CountOrZero = 0
    audio_hidden_size: SizeOrZero = 0
    audio_heads: Count = 1
    audio_activation: str = ""
    audio_norm_eps: PositiveOrZero = 0.0
    audio_clipped_linears: bool = False
    audio_conv_channels: Numbers = ()
    audio_conv_size: SizeOrZero = 0
    audio_chunk_size: SizeOrZero = 0
    audio_context_left: SizeOrZero = 0
    audio_context_right: SizeOrZero = 0
    audio_logit_cap: PositiveOrZero = 0.0
    audio_residual_weight: PositiveOrZero = 0.0
    audio_out_size: SizeOrZero = 0
    audio_token_id: TokenId = 0

    # Images and videos in the text
    bidirectional_attention: Literal["vision"] | None = None  # among the tokens of one image
    mrope_section: Numbers = ()  # how many RoPE frequencies follow time, height and width
    tokens_per_second: SizeOrZero = 0
    image_token_id: TokenId = 0
    video_token_id: TokenId = 0
    vision_start_token_id: TokenId = 0
    vision_end_token_id: TokenId = 0
    video_start_token_id: TokenId = 0
    video_end_token_id: TokenId = 0

    @property
    def qkv_size(self) -> int:
        return 3 * self.vision_hidden_size

    @property
    def merged_size(self) -> int:
        """The features of the neighbouring patches that become one token."""
        rows, columns = self.vision_merge_kernel or (self.vision_merge_size,) * 2
        return rows * columns * self.vision_hidden_size

    @property
    def patches_per_image(self) -> int:
        return (self.vision_image_size // self.vision_patch_size) ** 2

    def tp_dimensions_if_rebuilt(self) -> dict[str, int]:
        """Return the sizes that TP must divide, in a stack that follows its Megatron mapping."""
        return {}

    def check(self) -> None:
        self.require("vision_layers", "vision_hidden_size", "vision_ffn_size")
        if not self.vision_head_dim and self.vision_hidden_size % self.vision_heads:
            raise ValueError(
                f"{self.vision_heads} heads do not divide the vision encoder's hidden size of "
                f"{self.vision_hidden_size}"
            )
        if self.vision_out_size not in (0, self.hidden_size):
            raise ValueError(
                f"the vision encoder gives {self.vision_out_size} features, and the text model "
                f"takes {self.hidden_size}"
            )
        if len(self.mrope_section) not in (0, 3) or len(self.vision_merge_kernel) not in (0, 2):
            raise ValueError("mrope_section needs three numbers, and a merge kernel two")
        if any(layer >= self.vision_layers for layer in self.deepstack_layers):
            raise ValueError(f"deepstack takes a layer past the encoder's {self.vision_layers}")


# The axes of a convolution that embeds a patch of a few frames.
VIDEO_PATCH = (
    "vision_hidden_size", "vision_channels", "vision_temporal_patch_size", "vision_patch_size",
    "vision_patch_size",
)  # fmt: skip
