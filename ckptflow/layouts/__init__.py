"""A layout says how a family's logical tensors are named, fused, ordered and split in files."""

from ckptflow.layouts.base import Layout
from ckptflow.layouts.codegeex import CodeGeeXLayout
from ckptflow.layouts.gguf import Gguf
from ckptflow.layouts.hf import HuggingFace, HuggingFaceBin, sharded
from ckptflow.layouts.hf.adapter import LoraAdapter
from ckptflow.layouts.megatron.clip import MegatronClip
from ckptflow.layouts.megatron.dist import MegatronDist
from ckptflow.layouts.megatron.fsdp import MegatronFsdp
from ckptflow.layouts.megatron.ranks import Megatron
from ckptflow.layouts.meta import Meta, MetaMerged
from ckptflow.layouts.mindspore import MindSpore
from ckptflow.layouts.mistral import Mistral
from ckptflow.layouts.openai_clip import OpenAIClip

# Where a folder holds several sets of weights, the earliest here is taken.
LAYOUTS: dict[str, Layout] = {
    layout.name: layout
    for layout in (
        HuggingFace(),
        HuggingFaceBin(),
        LoraAdapter(),
        sharded.Zero(),
        CodeGeeXLayout(),
        MegatronDist(),
        MegatronFsdp(),
        Megatron(),
        MegatronClip(),
        Mistral(),
        Meta(),
        MetaMerged(),
        MindSpore(),
        OpenAIClip(),
        sharded.RankFiles(),
        sharded.ShardedSafetensors(),
        sharded.Dcp(),
        Gguf(),
    )
}
