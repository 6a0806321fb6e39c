"""Where megatron-core's GPTModel finds a layer: in which pipeline stage, and on which ranks."""

import re

from ckptflow.base.runner import Tick
from ckptflow.checks.reference.weights import RankTensors, StoredModel
from ckptflow.layouts.checkpoint import Checkpoint
from ckptflow.tensors.stream import Reader

Stage = dict[tuple[int, int], RankTensors]  # by tensor rank and expert rank


class MegatronModel(StoredModel):
    def __init__(self, checkpoint: Checkpoint, dtype: str, reader: Reader, tick: Tick) -> None:
        super().__init__(checkpoint, dtype, reader, tick)
        self._options = checkpoint.description.options
        stages: dict[tuple[int, int], Stage] = {}  # by virtual chunk and pipeline rank
        for file, tensors in self.stored.items():
            tp_rank, *other_ranks = map(int, re.findall(r"\d+", file) or "0")
            ep_rank = other_ranks.pop() if self._options.ep > 1 else 0
            pp_rank = other_ranks[0] if other_ranks else 0
            for key, tensor in tensors.items():
                chunk, _, name = key.rpartition("/")
                stage = stages.setdefault((int(chunk.removeprefix("model") or 0), pp_rank), {})
                stage.setdefault((tp_rank, ep_rank), {})[name] = tensor
        self._stages = [stages[place] for place in sorted(stages)]  # in running order
        self._layers = [
            (stage, local)
            for stack in ("decoder", "mtp")
            for stage in self._stages
            for local in _list_layer_numbers(stack, stage[0, 0])
        ]

    def _tensor_ranks(self, stage: Stage) -> list[RankTensors]:
        by_tensor_rank = {tp: rank for (tp, _), rank in reversed(stage.items())}
        return [by_tensor_rank[tp] for tp in range(self._options.tp)]

    def layer_ranks(self, layer: int, expert: int | None = None) -> list[RankTensors]:
        stage = self._layers[layer][0]
        if expert is None:
            return self._tensor_ranks(stage)
        ep_rank, etp = expert * self._options.ep // self.arch.num_experts, self._options.expert_tp
        by_shard = {tp % etp: rank for (tp, ep), rank in reversed(stage.items()) if ep == ep_rank}
        return [by_shard[shard] for shard in range(etp)]

    def ranks_with(self, key: str) -> list[RankTensors]:
        return next((self._tensor_ranks(s) for s in self._stages if key in s[0, 0]), [])

    def local_layer(self, layer: int) -> int:
        return self._layers[layer][1]

    def local_expert(self, expert: int) -> int:
        return expert % (self.arch.num_experts // self._options.ep)


def _list_layer_numbers(stack: str, rank: RankTensors) -> list[int]:
    return sorted({int(key.split(".")[2]) for key in rank if key.startswith(f"{stack}.layers.")})
