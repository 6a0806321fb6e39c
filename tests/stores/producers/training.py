"""The tiny models that every producer starts from, and two steps of training."""

import json

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

assert LlamaForCausalLM  # imported here once, and not by every rank

STEPS, LENGTH, RATE = 2, 16, 1e-2
FROZEN = ("model.layers.0.self_attn.o_proj.weight", "model.norm.weight")
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def rounded_up(number, multiple):
    return -(-number // multiple) * multiple


def configure(options, family=None, **more):
    family = options.family or ("qwen3_moe" if options.moe else family or "llama")
    sizes = {
        "hidden_size": options.hidden,
        "num_hidden_layers": options.layers,
        "num_attention_heads": options.heads,
        "vocab_size": options.vocab,
    }
    if family == "gpt2":
        sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    else:
        sizes |= {
            "intermediate_size": options.ffn,
            "num_key_value_heads": options.kv_heads,
            "tie_word_embeddings": options.tied,
        }
        if not family.startswith("deepseek"):  # whose config derives it
            sizes["head_dim"] = options.hidden // options.heads
    return AutoConfig.for_model(family, **(sizes | EXPERTS.get(family, {}) | more | options.config))


def randomise(model):
    """Norms and biases too, so that no two tensors are alike."""
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.ndim == 1), 0.1)
    return model


def build(config, dtype):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.config.architectures = [type(model).__name__]
    return randomise(model)


def trainee(out, options, dtype=None):
    """The model to train, which is also saved as the base unless ``out`` is None."""
    model = build(configure(options, use_cache=False), dtype or options.dtype or "float32")
    for name in FROZEN if options.frozen else ():
        model.get_parameter(name).requires_grad_(False)
    if options.buffer:
        model.model.register_buffer("marker", torch.linspace(0, 1, 5))
    if out:
        save_plain(out / "base", model.config, model.state_dict())
    if not options.final_norm:
        model.model.norm = torch.nn.Identity()
    return model


def tokens(options, seed):
    return torch.randint(options.vocab, (1, LENGTH), generator=torch.Generator().manual_seed(seed))


def loss_of(model, options, step):
    # Each rank has its own data, but the ranks of one tensor parallel group share theirs.
    output = model(tokens(options, 1000 * step + dist.get_rank() // options.tp))
    return getattr(output, "logits", output).float().logsumexp(-1).mean()


def train(model, options, optimizer=None):
    if optimizer is None:
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=RATE)
    for step in range(STEPS):
        loss_of(model, options, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def save_plain(folder, config, weights):
    """Under the names as given, which ``save_pretrained`` would change."""
    if dist.is_initialized() and dist.get_rank():
        return
    weights = {key: value.detach().contiguous() for key, value in weights.items()}
    if config.tie_word_embeddings:
        weights.pop("lm_head.weight", None)
    settings = config.to_dict()
    settings.pop("quantization_config", None)
    embedding = next(w for key, w in weights.items() if "embed" in key or "wte" in key)
    settings["dtype"] = str(embedding.dtype).removeprefix("torch.")
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
