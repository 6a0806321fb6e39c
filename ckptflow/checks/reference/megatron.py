"""Where megatron-core's GPTModel finds a layer: in which pipeline stage, and on which ranks."""

import re

from ckptflow.base.runner import Tick
from ckptflow.checks.reference.weights import RankTensors, StoredModel
from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.tensors.stream import Reader

Stage = dict[tuple[int, int], RankTensors]  # by tensor rank and expert rank


class MegatronModel(StoredModel):
    def __init__(self, checkpoint: Checkpoint, dtype: str, reader: Reader, tick: Tick) -> None:
        """Sort the stored tensors by pipeline stage and rank, and note where each layer is."""
        super().__init__(checkpoint, dtype, reader, tick)
        self._options = checkpoint.description.options
        stages: dict[tuple[int, int], Stage] = {}  # by virtual chunk and pipeline rank
        for file, tensors in self.stored.items():
            # Rank folders are named mp_rank_TP[_PP][_EP]. A name without a number counts as rank 0.
            tp_rank, *other_ranks = map(int, re.findall(r"\d+", file) or "0")
            ep_rank = other_ranks.pop() if self._options.ep > 1 else 0
            pp_rank = other_ranks[0] if other_ranks else 0
            for key, tensor in tensors.items():
                # With virtual pipelining, a key begins with its chunk, as in "model1/".
                chunk, _, name = key.rpartition("/")
                stage = stages.setdefault((int(chunk.removeprefix("model") or 0), pp_rank), {})
                stage.setdefault((tp_rank, ep_rank), {})[name] = tensor
        self._stages = [stages[place] for place in sorted(stages)]  # in running order
        # For each layer of the model, MTP's last: its stage, and its number in that stage.
        self._layers = [
            (stage, local_number)
            for module in ("decoder", "mtp")
            for stage in self._stages
            for local_number in _list_layer_numbers(module, stage[0, 0])
        ]

    def _tensor_ranks(self, stage: Stage) -> list[RankTensors]:
        """Return the tensors of each TP rank in a stage, from the first EP rank that has them."""
        # Reversed, so that the first entry for a TP rank is the one that stays.
        by_tensor_rank = {tp: rank for (tp, _), rank in reversed(stage.items())}
        return [by_tensor_rank[tp] for tp in range(self._options.tp)]

    def layer_ranks(self, layer: int, expert: int | None = None) -> list[RankTensors]:
        stage, _ = self._layers[layer]
        if expert is None:
            return self._tensor_ranks(stage)
        ep_rank = expert * self._options.ep // self.arch.num_experts
        etp = self._options.expert_tp
        # Reversed, so that of the ranks that have the same shard, the first is the one that stays.
        by_shard = {tp % etp: rank for (tp, ep), rank in reversed(stage.items()) if ep == ep_rank}
        return [by_shard[shard] for shard in range(etp)]

    def ranks_with(self, key: str) -> list[RankTensors]:
        for stage in self._stages:
            first_rank = stage[0, 0]
            if key in first_rank:
                return self._tensor_ranks(stage)
        return []

    def local_layer(self, layer: int) -> int:
        _, local_number = self._layers[layer]
        return local_number

    def local_expert(self, expert: int) -> int:
        return expert % (self.arch.num_experts // self._options.ep)


def _list_layer_numbers(module: str, rank: RankTensors) -> list[int]:
    """Return each N for which the rank has a key that begins with "<module>.layers.N."."""
    return sorted({int(key.split(".")[2]) for key in rank if key.startswith(f"{module}.layers.")})
