"""Which rank files there are, and which share of the model each holds."""

import math

from ckptflow.layouts.checkpoint import Options

FILE = "model_optim_rng.pt"


def rank_file(options: Options, tp: int, pp: int, ep: int) -> str:
    folder = f"mp_rank_{tp:02d}"
    if options.pp > 1:
        folder += f"_{pp:03d}"
    if options.ep > 1:
        folder += f"_{ep:03d}"
    return f"{folder}/{FILE}"


def ranks_of_a_stage(options: Options) -> list[tuple[int, int]]:
    """Each pair of a tensor rank and an expert rank that some GPU has, in the default rank order.

    They form a grid only if the experts are split as the rest is.
    """
    tp, etp, ep = options.tp, options.expert_tp, options.ep
    gpus = max(tp, etp * ep) if options.only_savers else math.lcm(tp, etp * ep)
    return sorted({(gpu % tp, gpu // etp % ep) for gpu in range(gpus)})


def rank_files(options: Options) -> list[str]:
    ranks = ranks_of_a_stage(options)
    return sorted(rank_file(options, tp, pp, ep) for tp, ep in ranks for pp in range(options.pp))


def chunk_name(options: Options, chunk: int) -> str:
    return f"model{chunk}" if options.vpp > 1 else "model"
