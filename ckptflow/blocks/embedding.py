"""What lies around a decoder's layers: the embedding, the final norm and the heads."""

from ckptflow.model.block import Block, NormedBlock, TensorSpec, norm_tensors
from ckptflow.model.mappings import Args, HfMapping, MegatronMapping, ModelView, pick_optional_args
from ckptflow.model.rule import ROWS, Rule, with_biases
from ckptflow.model.settings import Length, PositiveOrZero, Settings, Size, SizeOrZero


class Embedding(Block):
    TITLE = "embedding"
    TENSORS = {
        "embed": TensorSpec("vocab_size", "hidden_size"),
        "positions": TensorSpec("context_length", "hidden_size", when="learned_positions"),
    }
    hf = HfMapping(tensors={"model.embed_tokens.weight": "embed"})
    megatron = MegatronMapping(
        tensors={
            "embedding.word_embeddings.weight": Rule("embed", ROWS),
            "embedding.position_embeddings.weight": "positions",
        },
        other_settings=("scaled_embeddings",),
    )

    vocab_size: Size
    context_length: Length
    learned_positions: bool = False  # in place of RoPE
    scaled_embeddings: bool = False  # by the square root of the hidden size


class FinalNorm(NormedBlock):
    TITLE = "final norm"
    TENSORS = norm_tensors("final_norm")
    hf = HfMapping(tensors={"model.norm.weight": "final_norm"})
    megatron = MegatronMapping(
        tensors=with_biases({"decoder.final_layernorm.weight": "final_norm"})
    )


class LmHead(Block):
    TITLE = "LM head"
    TENSORS = {"head": TensorSpec("vocab_size", "hidden_size")}
    hf = HfMapping(tensors={"lm_head.weight": "head"})
    megatron = MegatronMapping(tensors={"output_layer.weight": Rule("head", ROWS)})

    vocab_size: Size


class ScoreHead(Block):
    """The head of a reward or value model, which gives a few scores in place of logits."""

    TITLE = "score head"
    TENSORS = {
        "score": TensorSpec("num_labels", "hidden_size"),
        "score_bias": TensorSpec("num_labels", when="score_bias"),
    }
    hf = HfMapping(tensors=with_biases({"score.weight": "score"}))
    # Trainers put a plain linear layer in the LM head's place.
    megatron = MegatronMapping(tensors=with_biases({"output_layer.weight": "score"}))

    num_labels: SizeOrZero = 0
    score_bias: bool = False
    scores_tokens: bool = False  # a value model scores each token, and a reward model the last

    def check(self) -> None:
        if self.score_bias or self.scores_tokens:
            self.require("num_labels")


class _LogitSoftcapInMegatron(MegatronMapping["LogitSoftcap"]):
    def write_args(self, block: "LogitSoftcap", model: ModelView) -> Args:
        return {"final_logit_softcapping": block.final_logit_softcap or None}

    def read_args(self, args: Args) -> Settings:
        return pick_optional_args(args, self.args, LogitSoftcap.neutral_settings())


class LogitSoftcap(Block):
    """Squeezes the logits with a tanh, so that none exceeds the cap."""

    TITLE = "logit soft-capping"
    megatron = _LogitSoftcapInMegatron(args={"final_logit_softcap": "final_logit_softcapping"})

    final_logit_softcap: PositiveOrZero = 0.0
