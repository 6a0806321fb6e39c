"""The names of Megatron's rank files for given TP, PP and EP sizes."""

import math

from ckptflow.layouts.checkpoint import Options

FILE = "model_optim_rng.pt"


def rank_file(options: Options, tp: int, pp: int, ep: int) -> str:
    """Return the path of the file for these TP, PP and EP ranks. ``options`` has the sizes."""
    folder = f"mp_rank_{tp:02d}"
    if options.pp > 1:
        folder += f"_{pp:03d}"
    if options.ep > 1:
        folder += f"_{ep:03d}"
    return f"{folder}/{FILE}"


def ranks_of_a_stage(options: Options) -> list[tuple[int, int]]:
    """Return each (TP rank, EP rank) pair that some GPU has, in Megatron's default rank order.

    The pairs form a full grid only if the experts have the same TP size as the other layers.
    """
    tp, etp, ep = options.tp, options.expert_tp, options.ep
    # Megatron saves from the first GPUs only, but loads on all: the pairs repeat after the lcm.
    gpus = max(tp, etp * ep) if options.only_savers else math.lcm(tp, etp * ep)
    return sorted({(gpu % tp, gpu // etp % ep) for gpu in range(gpus)})


def rank_files(options: Options) -> list[str]:
    ranks = ranks_of_a_stage(options)
    return sorted(rank_file(options, tp, pp, ep) for tp, ep in ranks for pp in range(options.pp))


def chunk_name(options: Options, chunk: int) -> str:
    """Return the state dict's key for a virtual pipeline chunk."""
    return f"model{chunk}" if options.vpp > 1 else "model"
