"""Convert a checkpoint to another layout, and prove that it is the same model.

  python -m flows.convert model=llama13b target=megatron_tp4
  python -m flows.convert source.path=hf://org/name target=megatron target.tp=2 target.pp=2
  python -m flows.convert source.path=runs/exp1 source.base=base_model target=hf
  python -m flows.convert --multirun model=tiny target=megatron_tp2,megatron_tp4

What to read
  source.path=PATH       a folder, a file, s3://bucket/prefix, or hf://org/name[@revision]
  source.stream=true     read hf:// weights by ranges, and download none
  model=NAME             a preset: the default source, and the settings that files leave out
  model.KEY=VALUE        one such setting, such as model.num_heads or model.vocab_size
  source=NAME            the layout to take, where a folder holds more than one
  source.base=PATH       the model that it was trained from: gives the config and tokenizer it lacks
  source.tokenizer=PATH  where to take the tokenizer from
  source.ignore=[GLOB]   files of the source to leave out on purpose
  source.override.KEY=VALUE   replace a setting that the files record wrongly, such as rope_type
  source.treat_as=TYPE   read it as this model_type, such as llama, whatever its class is called
  source.treat_as=raw    copy the tensors with no architecture check

What to write
  target=NAME            the layout (default: hf)
  target.tp, .pp, .vpp, .ep              parallel sizes; for meta, tp is the shard count
  target.norms=te|local                  Megatron's two norm namings
  target.iteration=N                     Megatron: write iter_N in place of release
  target.shards=N, .max_shard_size=5GB   Hugging Face sharding
  target.dtype=keep|fp32|fp16|bf16
  target.context_length, .eos_token_id   values to write in place of the source's
  output.path=DIR        or s3://bucket/prefix; default: outputs/<model>/<target>
                         it may hold {iteration}, ${target.tp} or ${oc.env:SCRATCH}
  output.root=DIR        in place of outputs/
  output.overwrite=true  replace a different conversion, once the new one is verified

How
  verify=exact|none          bit for bit (default); checksums only
  verify=load|logits         exact, plus a load in transformers or a forward pass
  dry_run=true               print the plan and the disk needed, and write nothing
  runner=threads|dask
  history=false              run with no Prefect: no history, retries or resuming

An interrupted run goes on where it stopped when the same command is given again.
Every key is in docs/configuration.md.
"""

from omegaconf import OmegaConf

from flows.cli import command, config, results, terminal
from flows.cli.interpolation import escaped
from flows.cli.results import Result
from flows.history import converting


def convert() -> int:
    choices = config.choices_text(command.config_dir(), "target", "source", "model")
    parser = command.parser("convert", __doc__ + choices)
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="sweep comma-separated values"
    )
    parser.add_argument("--cfg", nargs="?", const="job", help="print the resolved config and stop")
    arguments = command.parse(parser)
    sweep = config.sweep(arguments.overrides) if arguments.multirun else [arguments.overrides]
    configs = list(map(config.Composer(arguments.config_dir), sweep))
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
