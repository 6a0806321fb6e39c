"""Keys that any model's config.json may have, and that do not change the forward pass."""

_BOOKKEEPING = (
    "_attn_implementation", "_attn_implementation_autoset", "_commit_hash", "_from_model_config",
    "_name_or_path", "architectures", "attn_implementation", "chunk_size_feed_forward", "dtype",
    "finetuning_task", "gradient_checkpointing", "id2label", "initializer_factor",
    "initializer_range", "label2id", "model_type", "output_attentions", "output_hidden_states",
    "prefix", "problem_type", "return_dict", "task_specific_params", "tf_legacy_loss",
    "tie_word_embeddings", "tokenizer_class", "torch_dtype", "torchscript",
    "transformers.js_config", "transformers_version", "unsloth_fixed", "unsloth_version",
    "use_bfloat16", "use_cache",
)  # fmt: skip
_GENERATION = (
    "bad_words_ids", "begin_suppress_tokens", "bos_token_id", "decoder_start_token_id",
    "diversity_penalty", "do_sample", "early_stopping", "eos_token_id", "forced_bos_token_id",
    "forced_eos_token_id", "length_penalty", "max_length", "max_sequence_length", "min_length",
    "no_repeat_ngram_size", "num_beam_groups", "num_beams", "num_return_sequences", "pad_token_id",
    "repetition_penalty", "sep_token_id", "suppress_tokens", "temperature", "top_k", "top_p",
    "typical_p",
)  # fmt: skip
IGNORED_CONFIG_KEYS = frozenset(_BOOKKEEPING + _GENERATION)
