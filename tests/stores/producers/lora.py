"""peft's adapters, and its own merge of them."""

import peft
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM

from tests.stores.producers.fsdp import gathered
from tests.stores.producers.lora_changes import save_changes
from tests.stores.producers.lora_fields import STARTS
from tests.stores.producers.training import PROJECTIONS, build, configure, save_plain, trainee


def adapted(model, options, **settings):
    settings = {"lora_alpha": 12, "target_modules": PROJECTIONS} | settings | options.lora
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def adapted_trainee(out, options):
    return adapted(trainee(out, options), options, r=4)


def save_merged(out, options, sharded):
    weights = gathered(sharded)
    if not dist.get_rank():
        whole = adapted_trainee(None, options)
        whole.load_state_dict(weights)
        save_plain(out / "hf", whole.config, whole.merge_and_unload().state_dict())


def adapter(out, options, family, added_tokens, settings):
    if options.base:
        (out / "base").symlink_to(options.base)
    else:
        build(configure(options, family), options.dtype or "bfloat16").save_pretrained(out / "base")

    def base():
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_pretrained(out / "base")
        if added_tokens:
            model.resize_token_embeddings(model.config.vocab_size + added_tokens)
        return model

    model = adapted(base(), options, r=options.rank, **settings)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(out / "ckpt")
    merged = peft.PeftModel.from_pretrained(base(), out / "ckpt").merge_and_unload()
    merged.save_pretrained(out / "hf")


def changes(out, options):
    save_changes(out, STARTS[options.start])


def live(out, options):
    """An adapter of ``options.base``, and the logits of the model as it was when it was saved."""
    settings = dict(options.lora)
    loader = getattr(transformers, settings.pop("loader", "AutoModelForCausalLM"))
    torch.manual_seed(1)
    model = loader.from_pretrained(options.base, dtype=torch.float32, attn_implementation="eager")
    if added := settings.pop("added_tokens", 0):
        model.resize_token_embeddings(model.config.vocab_size + added)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(out / "ckpt")
    model.config.save_pretrained(out / "hf")
    tokens = torch.arange(24)[None] * 4 + 3
    with torch.no_grad():
        torch.save((tokens, model(tokens).logits), out / "hf/logits.pt")
