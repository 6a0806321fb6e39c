from ckptflow.families.decoder.blocks import Attention, GatedMlp
from ckptflow.families.decoder.family import Family, register

register(Family("llama", "LlamaForCausalLM", layer=lambda *_: (Attention, GatedMlp), usual=True))
