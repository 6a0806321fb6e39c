// logits ID,ID,... MODEL OUTPUT [MODEL OUTPUT]...: the float32 logits at every position.
// Each model runs in its own process, since llama.cpp may abort. One that fails gets no output,
// and its error is printed. If POOLED is set, the output is the pooled embedding instead:
// llama-embedding may exit before it has printed all of one.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CONTEXT = 256 };

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stdout), fflush(stdout);
}

static int write_logits(struct llama_batch batch, const char *model_path, const char *output_path) {
    struct llama_model *model = llama_model_load_from_file(model_path, llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params settings = llama_context_default_params();
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.n_ctx = CONTEXT;
    settings.embeddings = getenv("POOLED") != NULL;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context || llama_decode(context, batch)) return 2;
    float *values = llama_get_logits(context);
    size_t count = (size_t)batch.n_tokens * llama_vocab_n_tokens(llama_model_get_vocab(model));
    if (settings.embeddings) {
        values = llama_get_embeddings_seq(context, 0);
        count = llama_model_n_embd(model);
    }
    if (!values) return 3;
    FILE *output = fopen(output_path, "wb");
    fwrite(values, sizeof(float), count, output);
    return fclose(output);
}

int main(int argc, char **argv) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    llama_log_set(log_errors, NULL);
    ggml_backend_load_all();
    struct llama_batch batch = llama_batch_init(CONTEXT, 0, 1);
    for (char *id = strtok(argv[1], ","); id; id = strtok(NULL, ",")) {
        int at = batch.n_tokens++;
        if (at == CONTEXT) return 1;
        batch.token[at] = atoi(id);
        batch.pos[at] = at;
        batch.n_seq_id[at] = batch.logits[at] = 1;
        batch.seq_id[at][0] = 0;
    }
    for (int at = 2; at + 1 < argc; at += 2) {
        pid_t child = fork();
        if (child == 0) _exit(write_logits(batch, argv[at], argv[at + 1]));
        if (child < 0 || waitpid(child, NULL, 0) < 0) return 1;
    }
    return 0;
}
