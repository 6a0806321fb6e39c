from ckptflow.families.decoder.blocks import Attention, GatedMlp
from ckptflow.families.decoder.family import Family, register
from ckptflow.families.decoder.spellings import ATTENTION_BIAS, switch

register(
    Family(
        "llama",
        "LlamaForCausalLM",
        layer=lambda *_: (Attention, GatedMlp),
        spellings=(ATTENTION_BIAS, switch("mlp_bias", "mlp_bias")),
        usual=True,
    )
)
