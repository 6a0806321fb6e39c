"""The sections that convert random models. Each is given an empty folder on the disk."""

import shutil
import sys
from pathlib import Path

from benchmarks.commands import Command, convert, flows, standing_server
from benchmarks.measure import bytes_read, measure
from benchmarks.options import Options
from benchmarks.tables import (
    COPY,
    Contenders,
    Runs,
    print_cold,
    print_table,
    print_warm,
    side_by_side,
)

TP4, NO_HISTORY = "target=megatron_tp4", "history=false"
_QWEN3_VL_8B = """
vision_type=qwen3_vl vision_layers=27 vision_hidden_size=1152 vision_ffn_size=4304 vision_heads=16
vision_activation=gelu_pytorch_tanh vision_channels=3 vision_patch_size=16 vision_merge_size=2
vision_temporal_patch_size=2 vision_rope_theta=1e4 vision_positions=2304 vision_out_size=4096
deepstack_layers=[8,16,24] mrope_section=[24,20,20] image_token_id=151655 video_token_id=151656
vision_start_token_id=151652 vision_end_token_id=151653
"""
_NEMOTRON_3_NANO = """
model_type=nemotron_h hidden_size=2688 vocab_size=131072 context_length=262144 norm_eps=1e-5
num_heads=32 num_kv_heads=2 head_dim=128 mamba_num_heads=64 mamba_head_dim=64 mamba_num_groups=8
mamba_state_dim=128 mamba_conv_size=4 num_experts=128 experts_per_token=6 ffn_size=1856
shared_ffn_size=3712 router_score=sigmoid router_scale=2.5 rope_theta=1e4
num_layers=9 layer_pattern=MEMEM*EME
"""


def _llama(folder: Path, layers: int = 6) -> Path:
    keys = ("model=llama13b", f"model.num_layers={layers}", f"output.path={folder}")
    measure(flows("sample", *keys))
    return folder


def _mixtral(folder: Path, settings: str) -> Path:
    keys = [
        f"model.{setting}"
        for setting in f"model_type=mixtral experts_per_token=8 {settings}".split()
    ]
    measure(flows("sample", "model=tiny", *keys, f"output.path={folder}"))
    return folder


def _add_tokenizer(folder: Path) -> None:
    """transformers' script wants one with a piece for each embedding row."""
    script = """
import sys
from sentencepiece import sentencepiece_model_pb2 as pb
model = pb.ModelProto(trainer_spec={"model_type": "BPE"}, normalizer_spec={"name": "identity"})
for piece, kind in [("<unk>", 2), ("<s>", 3), ("</s>", 3)]:
    model.pieces.add(piece=piece, type=kind)
for number in range(31997):
    model.pieces.add(piece=chr(0x20000 + number))
open(sys.argv[1], "wb").write(model.SerializeToString())
"""
    measure([sys.executable, "-c", script, folder / "tokenizer.model"])


def _copies(source: Path, output: Path) -> Contenders:
    copy_and_compare = 'cp -r "$0" "$1" && for f in "$0"/*; do cmp "$f" "$1/${f##*/}"; done'
    on_all_cores = [sys.executable, "-m", "benchmarks.verified_copy", source, output]
    return {
        COPY: (source, ["sh", "-ec", copy_and_compare, source, output]),
        "a verified copy on all cores": (source, on_all_cores),
    }


def _both_ways(name: str, source: Path, output: Path, *keys: str) -> Contenders:
    return {
        name: (source, convert(source, output, *keys)),
        f"{name}, `{NO_HISTORY}`": (source, convert(source, output, *keys, NO_HISTORY)),
    }


def warm(work: Path, options: Options) -> None:
    meta, hf, megatron, output = _llama(work / "meta"), work / "hf", work / "tp4", options.in_memory
    measure(convert(meta, hf, "target=hf", NO_HISTORY))
    measure(convert(meta, megatron, TP4, NO_HISTORY))
    commands = {
        **_copies(meta, output),
        **_both_ways("Meta to megatron_tp4", meta, output, TP4),
        **_both_ways("Meta to hf", meta, output, "target=hf"),
        **_both_ways("Meta to hf, cast to bf16", meta, output, "target=hf", "target.dtype=bf16"),
        **_both_ways("hf to megatron_tp4", hf, output, TP4),
        **_both_ways("hf to megatron_tp8", hf, output, "target=megatron_tp8"),
        **_both_ways("hf to 1 GB shards", hf, output, "target.max_shard_size=1GB"),
        **_both_ways("Megatron to hf", megatron, output, "target=hf"),
    }
    print_warm("Warm", commands, options)


def checksums(work: Path, options: Options) -> None:
    _time_each_checksum("Checksums", _llama(work / "meta"), options)


def many_cores(work: Path, options: Options) -> None:
    """All of LLaMA 13B, warm. That takes 52 GB of memory, so it runs only when asked for."""
    _time_each_checksum("LLaMA 13B", _llama(work / "meta", layers=40), options)


def _time_each_checksum(title: str, meta: Path, options: Options) -> None:
    """One warm job with each checksum, and with the CPU's SHA instructions hidden from OpenSSL."""
    output = options.in_memory
    without_sha = ["env", "OPENSSL_ia32cap=:~0x20000000", *convert(meta, output, TP4)]
    commands = {
        **_copies(meta, output),
        **_both_ways("sha256", meta, output, TP4),
        **_both_ways("blake3", meta, output, TP4, "output.checksum=blake3"),
        "sha256, with no SHA instructions": (meta, without_sha),
    }
    print_warm(title, commands, options)


def scripts(work: Path, options: Options) -> None:
    meta, hf, output = _llama(work / "meta"), work / "hf", options.in_memory
    _add_tokenizer(meta)
    measure(convert(meta, hf, "target=hf", NO_HISTORY))
    script = [options.baseline, "-m", "transformers.models.llama.convert_llama_weights_to_hf"]
    script += ["--input_dir", str(meta), "--num_shards", "2", "--llama_version", "2"]
    usual = [sys.executable, "-m", "benchmarks.baselines"]
    commands: Contenders = {
        "transformers' script: Meta to hf": (meta, [*script, "--output_dir", output]),
        "load everything: hf to TP 4": (hf, [*usual, "megatron", hf, output]),
        "transformers' load and save: 1 GB shards": (hf, [*usual, "reshard", hf, output]),
    }
    print_table("The usual scripts", side_by_side(commands, output, options.repeats))


def cold(work: Path, options: Options) -> None:
    meta, output = _llama(work / "meta", layers=20), work / "out"
    commands = _copies(meta, output) | {
        "Meta to megatron_tp4": (meta, convert(meta, output, TP4)),
        "Meta to hf": (meta, convert(meta, output, "target=hf")),
    }
    print_cold("Cold", commands, output, options)


def moe(work: Path, options: Options) -> None:
    """6,144 experts' matrices of 0.7 MB each."""
    sizes = "num_layers=16 num_experts=128 hidden_size=1024 ffn_size=352 num_heads=8 dtype=float16"
    source, output = _mixtral(work / "moe", sizes), options.in_memory
    commands = {
        **_copies(source, output),
        **_both_ways("to EP 8", source, output, "target=megatron", "target.ep=8"),
        **_both_ways("to 1 GB shards", source, output, "target.max_shard_size=1GB"),
    }
    print_warm("16 layers of 128 experts", commands, options)


def experts(work: Path, options: Options) -> None:
    """DeepSeek-V3's numbers of layers and experts, with tiny tensors: the plan is all the cost."""
    sizes = "num_layers=61 num_experts=256 hidden_size=16 ffn_size=8 num_heads=8"
    source, output = _mixtral(work / "experts", sizes), options.in_memory
    split = ("target=megatron", "target.tp=8", "target.ep=32")
    commands = _both_ways("to TP 8 and EP 32", source, output, *split)
    print_warm("61 layers of 256 tiny experts", commands, options)


def deepseek(work: Path, options: Options) -> None:
    """The real widths, with one dense layer, one layer of 32 experts and the MTP layer."""
    source, output = work / "deepseek", work / "out"
    settings = ("model.num_layers=2", "model.dense_layers=1", "model.num_experts=32")
    measure(flows("sample", "model=deepseek_v3", *settings, f"output.path={source}"))
    split = ("target=megatron", "target.tp=2", "target.ep=8", "target.etp=1")
    commands = _copies(source, output) | {
        "to megatron_dist": (source, convert(source, output, "target=megatron_dist")),
        "to TP 2, EP 8 and ETP 1": (source, convert(source, output, *split)),
    }
    print_cold("DeepSeek-V3", commands, output, options)


def vision(work: Path, options: Options) -> None:
    """Qwen3-VL-8B's real shapes, beside its text model's: Qwen3-8B."""
    text, whole, output = work / "text", work / "whole", work / "out"
    measure(flows("sample", "model=qwen3_8b", f"output.path={text}"))
    encoder = (f"model.{setting}" for setting in _QWEN3_VL_8B.split())
    measure(flows("sample", "model=qwen3_8b", *encoder, f"output.path={whole}"))
    commands = {
        COPY: _copies(whole, output)[COPY],
        "to bridge": (whole, convert(whole, output, "target=bridge")),
        "to swift": (whole, convert(whole, output, "target=swift")),
        "Qwen3-8B to bridge": (text, convert(text, output, "target=bridge")),
    }
    print_cold("Qwen3-VL-8B", commands, output, options)
    for source in (text, whole):  # to save disk space
        measure(convert(source, source.with_suffix(".bridge"), "target=bridge", NO_HISTORY))
        shutil.rmtree(source)
    runs = {"Qwen3-VL-8B": whole.with_suffix(".bridge"), "Qwen3-8B": text.with_suffix(".bridge")}
    commands = {name: (run, convert(run, output, "target=hf")) for name, run in runs.items()}
    print_cold("Back to hf", commands, output, options)


def nemotron(work: Path, options: Options) -> None:
    """The first nine of Nemotron 3 Nano's layers, at their real widths."""
    source, output = work / "nemotron", work / "out"
    settings = (f"model.{setting}" for setting in _NEMOTRON_3_NANO.split())
    measure(flows("sample", "model=tiny", *settings, f"output.path={source}"))
    split = ("target=megatron", "target.tp=2", "target.ep=2", "target.etp=1")
    commands = {
        COPY: _copies(source, output)[COPY],
        "to megatron_dist": (source, convert(source, output, "target=megatron_dist")),
        "to TP 2, EP 2 and ETP 1": (source, convert(source, output, *split)),
    }
    print_cold("Nemotron 3 Nano", commands, output, options)


def reads(work: Path, options: Options) -> None:
    from ckptflow import conversion, steps
    from ckptflow.base.runner import Runner, no_tick
    from ckptflow.output import slabs
    from ckptflow.output.settings import Request, make_target
    from ckptflow.source.settings import Source

    model = conversion.read(origin := Source(path=str(_llama(work / "meta"))))
    size = sum(stamp.size for stamp in model.description.files.values())
    print("\n| TP | Bytes that `save` reads, over the source's |\n|--:|--:|")
    for tp in (1, 2, 4, 8):
        target = make_target("megatron", tp=tp)
        request = Request(source=origin, target=target, output=str(options.in_memory))
        planned = conversion.Conversion(request, Runner(), model)
        with planned.destination.locked():
            staging, before = steps.stage(planned.destination, planned.plan), bytes_read()
            for job in slabs.jobs_of(planned.plan, staging, steps.save, no_tick):
                job.run(no_tick)
            print(f"| {tp} | {(bytes_read() - before) / size:.3f} |", flush=True)
            shutil.rmtree(staging)


def quick(work: Path, options: Options) -> None:
    meta, done, tiny, output = _llama(work / "meta"), work / "done", work / "tiny", work / "out"
    measure(flows("sample", "model=tiny", f"output.path={tiny}"))
    small = convert(tiny, output, TP4)
    answers: dict[str, tuple[Command, int]] = {
        "`--help`": (flows("convert", "--help"), 0),
        "a mistyped key": (flows("convert", "target.pt=4"), 1),
        "`inspect`": (flows("inspect", meta), 0),
        "`dry_run`": (convert(meta, output, TP4, "dry_run=true"), 0),
        "importing Prefect": ([sys.executable, "-c", "from prefect import flow, task"], 0),
        "an up-to-date rerun": (convert(meta, done), 0),
    }
    with standing_server():
        measure(convert(meta, done))
        runs: Runs = {
            name: [measure(*each) for _ in range(options.repeats)] for name, each in answers.items()
        }
        both = _both_ways("a tiny conversion", tiny, output, TP4)
        runs |= side_by_side(both, output, options.repeats)
    new_home = ["sh", "-c", 'PREFECT_HOME=$(mktemp -d -p "$0") exec "$@"', work, *small]
    alone: Contenders = {"with no server": (tiny, small), "the first ever": (tiny, new_home)}
    print_table("Fixed costs", runs | side_by_side(alone, output, options.repeats))
