"""One rank of ms-swift, started from the command line of ``megatron sft``."""

# ruff: noqa: E402

from tests.training import startup  # isort: skip

import dataclasses
import sys
import tempfile
from unittest import mock

import mcore_bridge
import torch
from mcore_bridge.model.gpts import nemotron_h
from mcore_bridge.model.modules import gated_delta_net
from megatron.core.ssm.gated_delta_net.common import torch_l2norm
from megatron.core.transformer import MLATransformerConfig
from megatron.core.utils import unwrap_model

# ms-swift 4.6 imports these from where older releases of the two had them.
mcore_bridge.unwrap_model = unwrap_model
sys.modules["megatron.core.dist_checkpointing.strategies.async_utils"] = mock.MagicMock()
gated_delta_net.l2norm = torch_l2norm
del nemotron_h.NemotronHMambaMixer._ssm_training  # it only casts, with an older signature
# megatron-core 0.21 reads these from the config of sparse attention, and this one lacks them.
for field in dataclasses.fields(MLATransformerConfig):
    if (
        not hasattr(mcore_bridge.ModelConfig, field.name)
        and field.default is not dataclasses.MISSING
    ):
        setattr(mcore_bridge.ModelConfig, field.name, field.default)

from modelscope.hub.utils.utils import get_cache_dir
from swift.megatron.arguments import MegatronSftArguments
from swift.megatron.model import get_mcore_model
from swift.megatron.utils import load_mcore_checkpoint, save_mcore_checkpoint
from swift.utils import parse_args
from transformers import AutoConfig, Gemma4Model, PreTrainedConfig

from tests.stacks import running

# None of these describes the model.
_OWN_FLAGS = (
    "--dataset unused --torch_dtype float32 --padding_free false --attention_backend unfused "
    "--no_save_optim true --no_save_rng true --use_hf true --report_to swanlab --check_model false "
    "--template default"
)


class BailingMoeV2Config(PreTrainedConfig):
    """In the place of the publisher's, which comes with the model."""

    model_type = "bailing_moe_v2"


AutoConfig.register("bailing_moe_v2", BailingMoeV2Config)
_split_image_features = Gemma4Model.get_image_features


def _join_image_features(*arguments, **settings):
    """As in the transformers that mcore-bridge 1.8 is written for."""
    output = _split_image_features(*arguments, **settings)
    output.pooler_output = torch.cat(output.pooler_output)
    return output


Gemma4Model.get_image_features = _join_image_features


def _build(flags, output_dir):
    own = [*_OWN_FLAGS.split(), "--output_dir", str(output_dir)]
    args, unknown = parse_args(MegatronSftArguments, [*flags, *own])
    assert not unknown, unknown
    settings = running.CPU_SETTINGS | running.FLOAT32_INDEXER
    args.megatron_extra_kwargs = settings | (args.megatron_extra_kwargs or {})
    (model,) = get_mcore_model(args, AutoConfig.from_pretrained(args.model_dir))
    return args, model


def load_and_run(split, output, flags, inputs, save_rank_files=None):
    with tempfile.TemporaryDirectory() as output_dir:
        args, model = _build(flags, output_dir)
    running.forget_weights(model)
    if running.is_torch_dist(output):
        running.require_same_keys(model, output)
        load_mcore_checkpoint(args, [model])
    else:
        running.load_rank_file(model, output, split)
    if save_rank_files:
        running.save_rank_file(model, save_rank_files, split)
    inputs = torch.load(inputs)
    if "image_position_ids" in inputs:  # Gemma 4 edits the mask that the data loader makes
        length = inputs["input_ids"].shape[1]
        inputs["attention_mask"] = torch.ones(1, 1, length, length).triu(1).bool()
    return running.forward(model, inputs)


def import_and_save(split, hf, flags, saved):
    """Saves ms-swift's own import of a Hugging Face model."""
    with tempfile.TemporaryDirectory() as output_dir:
        args, model = _build([*flags, "--model", str(hf)], output_dir)
    model.config.bridge.load_weights([model], args.model_dir)
    save_mcore_checkpoint(args, [model], output_dir=str(saved))


def main(number, split, jobs, scratch):
    get_cache_dir.return_value = str(scratch)  # of the faked modelscope, for its lock files
    startup.run_job(number, split, jobs, scratch, globals())
