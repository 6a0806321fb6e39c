// logits MODEL OUTPUT ID...: the float32 logits at every position, with a float32 cache.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int count = argc - 3;
    ggml_backend_load_all();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params settings = llama_context_default_params();
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.n_threads = settings.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(model, settings);
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    for (int at = 0; at < count; at++) {
        batch.token[at] = atoi(argv[3 + at]);
        batch.pos[at] = at;
        batch.n_seq_id[at] = batch.logits[at] = 1;
        batch.seq_id[at][0] = 0;
    }
    batch.n_tokens = count;
    if (!context || llama_decode(context, batch)) return 2;
    FILE *output = fopen(argv[2], "wb");
    int width = llama_vocab_n_tokens(llama_model_get_vocab(model));
    fwrite(llama_get_logits(context), sizeof(float), (size_t)count * width, output);
    return fclose(output);
}
