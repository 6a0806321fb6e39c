"""Convert a checkpoint to another layout, and prove that it is the same model.

  ckptflow convert SOURCE OUTPUT [KEY=VALUE...]
  ckptflow convert runs/exp1 exports/exp1 source.base=base_model target.quantize=fp8
  ckptflow convert hf://org/name start target=megatron target.tp=2 target.pp=2
  ckptflow convert model=llama13b target=megatron_tp4
  ckptflow convert --multirun model=tiny target=megatron_tp2,megatron_tp4

What to read
  source.path=PATH            a folder, a file, a run, s3://bucket/prefix, hf://org/name[@revision]
  source=NAME, source.layout  the layout to take, where a folder holds more than one
  source.base=PATH            the model that it was trained from, for the config and tokenizer
  source.tokenizer=PATH       where to take the tokenizer from
  source.skip=[vision,mtp]    components to leave out
  source.from_base=[vision]   components to take from source.base
  source.ignore=[GLOB]        files to leave out on purpose
  source.treat_as=TYPE|raw    read it as this model_type, such as llama; or with no checks
  source.override.KEY=VALUE   replace a setting that the files record wrongly, such as rope_type
  source.dequantize=true      decode FP8, INT4, MXFP4 or Q8_0
  source.average=N|[PATH,..]  the mean of a run's last N steps, or of these checkpoints
  source.state_dict=NAME      the entry to take, such as ema, where a file has several
  source.on_nan=warn|fail     what to do about NaNs and infinities
  source.stream=true          read hf:// weights by ranges, and download none
  source.replica_tolerance=X  how far a tensor that several ranks repeat may differ
  source.checklist=true       check Meta's checklist.chk
  model=NAME                  a preset: the default source, and the settings that files leave out
  model.KEY=VALUE             one such setting; they are listed below

What to write
  target=NAME, target.layout  the layout (default: hf)
  target.stack=NAME           rank files with the keys of bridge, verl, swift or slime
  target.dtype=keep|fp32|fp16|bf16
  target.quantize=fp8|int4|mxfp4|q8_0|base
  target.tp, target.pp, target.vpp, target.ep, target.etp
                              parallel sizes; for meta, tp is the number of shards
  target.pipeline=LAYOUT, target.first_stage_layers, target.last_stage_layers
                              Megatron: uneven pipeline stages
  target.norms=te|local, target.mtp_name
                              Megatron: the names of norms and of the MTP layer
  target.iteration=N          Megatron: write iter_N in place of release
  target.tokenizer_model      Megatron: the tokenizer to name in its args
  target.shards=N, target.max_shard_size=5GB
                              Hugging Face: the number or the size of the files
  target.embedding_split      Meta: vocab or width
  target.tokenizer_pre        GGUF: llama.cpp's rule for splitting text
  target.context_length, target.bos_token_id, target.eos_token_id, target.pad_token_id
                              values to write in place of the source's
  output.path=DIR             or s3://bucket/prefix; default: outputs/<model>/<target>
                              it may hold {iteration}, ${target.tp} or ${oc.env:SCRATCH}
  output.root=DIR             in place of outputs/
  output.overwrite=true       replace a different conversion, once the new one is verified
  output.checksum=sha256|blake3
                              SHA256SUMS (default), or B3SUMS, which is faster

How
  verify=exact|none           bit for bit (default); checksums only
  verify=load|logits          exact, plus a load in transformers or a forward pass
  dry_run=true                print the plan and the disk needed, and write nothing
  history=false               run with no Prefect: no history or retries
  hooks.on_success=[ARG,..], hooks.on_failure=[ARG,..], hooks.timeout=SECONDS
                              a command to run afterwards, given the JSON result on its input
  runner=threads|dask, runner.kind, runner.workers, runner.address
  runner.slab_size=512MiB, runner.retries, runner.retry_delay, runner.worker_timeout
  newest=N                    in a batch: only a glob's N highest steps

An interrupted run goes on where it stopped when the same command is given again.
docs/configuration.md has the details.
"""

from omegaconf import OmegaConf

from ckptflow.base.errors import CkptflowError
from flows.cli import command, config, results, terminal
from flows.cli.interpolation import escaped
from flows.cli.results import Result
from flows.history import converting


def convert() -> int:
    choices = config.choices_text(command.config_dir(), "target", "source", "model")
    parser = command.parser("convert", __doc__ + choices + config.model_keys_text())
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="sweep comma-separated values"
    )
    parser.add_argument("--cfg", nargs="?", const="job", help="print the resolved config and stop")
    arguments = command.parse(parser)
    overrides = config.take_paths(arguments.overrides, "source.path", "output.path")
    sweep = config.sweep(overrides) if arguments.multirun else [overrides]
    configs = list(map(config.Composer(arguments.config_dir), sweep))
    if any(each["newest"] is not None for each in configs):
        raise CkptflowError(
            "newest is for a glob in a batch. Of a run, convert takes the last step."
        )
    if arguments.cfg:
        terminal.answer({"configs": configs})
        if not arguments.json:
            print("---\n".join(OmegaConf.to_yaml(escaped(each)) for each in configs), end="")
        return 0
    jobs = list(map(Result, configs))
    converting.convert_each(jobs)
    return results.print_final_report(jobs, several=arguments.multirun)


def main() -> None:
    command.run(convert)


if __name__ == "__main__":
    main()
