"""``python -m tests.flows.trainer_run MODEL`` trains, and rotates its steps under ``run/``."""

import shutil
import sys
import time
from pathlib import Path

import torch
import transformers

STEPS = 5


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def count_batches():
    """The batch's last job fails, and its hook adds a line to this file."""
    return len(Path("batches").read_text().splitlines()) if Path("batches").exists() else 0


class KeepCopies(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        name = f"checkpoint-{state.global_step}"
        shutil.copytree(f"run/{name}", f"kept/{name}")
        if state.global_step == 1:
            wait_for(Path("exports", name).exists)


def main(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    save_tokenizer = tokenizer.save_pretrained

    def save_slowly(step, **options):
        """Let a whole batch see a step that has its weights, and no tokenizer yet."""
        if step.endswith("checkpoint-2"):
            before = count_batches()
            wait_for(lambda: count_batches() >= before + 2)
        return save_tokenizer(step, **options)

    type(tokenizer).save_pretrained = lambda _, step, **options: save_slowly(step, **options)
    arguments = transformers.TrainingArguments(
        "run",
        max_steps=STEPS,
        save_steps=1,
        save_total_limit=2,
        learning_rate=1e-2,
        use_cpu=True,
        report_to=[],
    )
    rows = torch.randint(100, (8 * STEPS, 12), generator=torch.Generator().manual_seed(0))
    transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        data_collator=transformers.default_data_collator,
        processing_class=tokenizer,
        callbacks=[KeepCopies()],
    ).train()


if __name__ == "__main__":
    main(sys.argv[1])
