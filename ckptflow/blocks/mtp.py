"""Multi-token prediction (MTP): layers after the last, which each see one more token ahead."""

from ckptflow.model.block import Block, TensorSpec
from ckptflow.model.mappings import MegatronMapping
from ckptflow.model.rule import ROWS, Rule


class MtpProjection(Block):
    """What an MTP layer has besides an ordinary layer's blocks. Its HF keys are the family's."""

    TITLE = "MTP projection"
    TENSORS = {
        "mtp_embed_norm": TensorSpec("hidden_size"),
        "mtp_hidden_norm": TensorSpec("hidden_size"),
        "mtp_proj": TensorSpec("hidden_size", "input_size", never_quantized=True),
        "mtp_final_norm": TensorSpec("hidden_size"),
    }
    megatron = MegatronMapping(
        tensors={
            "enorm.weight": "mtp_embed_norm",
            "hnorm.weight": "mtp_hidden_norm",
            "eh_proj.weight": Rule("mtp_proj", ROWS),
            "final_layernorm.weight": "mtp_final_norm",
        },
        te_modules=("enorm", "hnorm", "eh_proj"),
    )

    @property
    def input_size(self) -> int:
        return 2 * self.hidden_size

    def tp_dimensions(self) -> dict[str, int]:
        return {"rows of the MTP projection": self.hidden_size}
