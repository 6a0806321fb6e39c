"""Tiny models, built and saved by transformers, that hide no mistake.

No two sizes are equal, heads / KV heads is not the number of KV heads, the rotary permutation is
neither the identity nor its own inverse, and norms, biases, theta and epsilon are not the defaults.
"""

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

SIZES = {
    "hidden_size": 96,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "intermediate_size": 168,
    "num_hidden_layers": 4,
    "vocab_size": 116,
    "max_position_embeddings": 512,
    "rms_norm_eps": 3e-4,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
DECODERS = {
    "llama": ("llama", {}),
    "llama_mha": ("llama", {"num_key_value_heads": 12, "rope_theta": 10000.0}),
    "llama3_tied": (
        "llama",
        {
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
            "rope_scaling": LLAMA3_ROPE,
            "max_position_embeddings": 131072,
        },
    ),
    "mistral": ("mistral", {"head_dim": 10, "sliding_window": 11}),
    "qwen2": ("qwen2", {"vocab_size": 101}),
    "qwen3": ("qwen3", {"head_dim": 14}),
    "mixtral": ("mixtral", {"num_local_experts": 6, "num_experts_per_tok": 2}),
    "qwen3_moe": (
        "qwen3_moe",
        {"head_dim": 14, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 36},
    ),
}
TOKENS = torch.randint(101, (2, 24), generator=torch.Generator().manual_seed(0))


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * 1.5 * parameter.shape[-1] ** -0.5)
            else:
                parameter.copy_(noise * 0.3 + name.endswith("weight"))
    return model.eval()


def decoder(name, seed=0, **changes):
    model_type, own = DECODERS[name]
    settings = {
        k: dict(v) if isinstance(v, dict) else v for k, v in (SIZES | own | changes).items()
    }
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return randomise(transformers.AutoModelForCausalLM.from_config(config), seed)


def phi3():
    sizes = {key: value for key, value in SIZES.items() if key != "head_dim"}
    config = transformers.Phi3Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return randomise(transformers.Phi3ForCausalLM(config))


def save_tokenizer(folder, size=SIZES["vocab_size"], end=7):
    """One word for each id, and "<end>" at ``end``."""
    words = {"<end>" if number == end else f"w{number}": number for number in range(size)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")
    fast.save_pretrained(folder)
    return folder


def load_strictly(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits(folder, tokens=TOKENS):
    return load_strictly(folder)(tokens).logits


def reply(folder):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        load_strictly(folder),
    )
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def saved_tensors(folder):
    """Every tensor of a Hugging Face folder, read by safetensors."""
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        other = found[key]
        assert (other.dtype, other.shape) == (tensor.dtype, tensor.shape), key
        as_bytes = (t.detach().contiguous().reshape(-1).view(torch.uint8) for t in (other, tensor))
        assert torch.equal(*as_bytes), key
