"""Small models and data for Trainer scripts. Nothing in it knows of accel."""

import hashlib
import json
import os
import random
import sys
from pathlib import Path

import torch
import transformers

# Trainer imports these if they are installed, which takes a fifth of a short job's time. So they
# count as absent, unless the script has imported them already.
for optional in ("datasets", "peft"):
    sys.modules.setdefault(optional, None)

from transformers import Trainer, TrainerCallback, TrainingArguments  # noqa: E402

RANK = int(os.environ.get("RANK", "0"))
WORDS = [f"w{number}" for number in range(40)]
USUAL = {
    "output_dir": os.environ.get("OUT", "out"),
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    "warmup_steps": 2,
    "logging_steps": 2,
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(3, 12))) for _ in range(count)]


def tokenized(count, seed=0):
    encode = tokenizer()
    return [{"input_ids": encode(text)["input_ids"]} for text in sentences(count, seed)]


def gpt(dropout=0.1):
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=43, n_positions=32, n_layer=1, n_embd=16, n_head=2, bos_token_id=1,
        eos_token_id=1, pad_token_id=0, resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout,
    )  # fmt: skip
    return transformers.GPT2LMHeadModel(config)


def language_trainer(kind=Trainer, dropout=0.1, data=None, parts=None, **arguments):
    """23 samples: an epoch ends with a short batch, in a short window."""
    return kind(
        gpt(dropout),
        TrainingArguments(**{**USUAL, **arguments}),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        train_dataset=tokenized(23) if data is None else data,
        eval_dataset=tokenized(10, seed=1),
        **(parts or {}),
    )


class Events(TrainerCallback):
    """Writes down every event, with the step at which it came."""

    def __init__(self, path):
        self.path = Path(path)

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return object.__getattribute__(self, name)

        def note(args, state, control, **_):
            if RANK == 0:
                with self.path.open("a") as file:
                    print(name, state.global_step, round(state.epoch or 0, 6), file=file)

        return note


def report(trainer):
    weights = b"".join(
        each.detach().flatten().view(torch.uint8).numpy().tobytes()
        for each in trainer.model.state_dict().values()
    )
    print(f"steps={trainer.state.global_step} digest={hashlib.sha256(weights).hexdigest()[:16]}")
    if trainer.is_world_process_zero():
        Path(trainer.args.output_dir, "history.json").write_text(
            json.dumps(trainer.state.log_history)
        )
