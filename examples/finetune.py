"""Fine-tunes a language model on a text file, with LoRA.

    pip install transformers datasets peft
    accel-launch -n 2 --run-dir tuned examples/finetune.py book.txt

The weights and the metrics are the same on any number of workers. Press Ctrl-C or kill a worker,
and the same command goes on where it was. The best model ends up in tuned/export.
"""

import argparse
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from datasets import IterableDataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import accel

parser = argparse.ArgumentParser(description="Fine-tunes a language model on a text file.")
parser.add_argument("text", type=Path, help="a file of UTF-8, which is read as a stream")
parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
parser.add_argument("--block", type=int, default=128, help="tokens in a sample")
parser.add_argument("--held-out", type=int, default=8, help="samples kept for the perplexity")
parser.add_argument("--evaluate-every", type=int, default=10, metavar="STEPS")
arguments = parser.parse_args()
if not arguments.text.is_file():
    parser.error(f"there is no file {arguments.text}")

# The data: a stream of lines, packed into blocks of equal length. Nothing in it mentions a rank.
tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)


def read_lines(path: Path) -> Iterator[dict[str, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from ({"text": line} for line in file)
    except UnicodeDecodeError as error:
        parser.error(f"{path} is not UTF-8 ({error.reason}); convert it with iconv")


def pack(lines: dict[str, list[str]]) -> dict[str, list[list[int]]]:
    """Cuts a thousand lines into blocks, and drops the few tokens that are left over."""
    tokens = tokenizer("".join(lines["text"]), verbose=False)["input_ids"]
    starts = range(0, len(tokens) - arguments.block + 1, arguments.block)
    return {"tokens": [tokens[start : start + arguments.block] for start in starts]}


def collate(samples: list[dict[str, list[int]]]) -> torch.Tensor:
    return torch.tensor([sample["tokens"] for sample in samples])


lines = IterableDataset.from_generator(read_lines, gen_kwargs={"path": arguments.text})
blocks = lines.map(pack, batched=True, remove_columns=["text"])
held_out = list(blocks.take(arguments.held_out))
training = blocks.filter(lambda _, number: number >= arguments.held_out, with_indices=True)
if not list(training.take(1)):
    parser.error(f"{arguments.text} is too short: lower --block or --held-out")
training = training.shuffle(seed=0, buffer_size=1000)

# The model. Only LoRA's small matrices are trained.
torch.manual_seed(0)
base: Any = AutoModelForCausalLM.from_pretrained(arguments.model)
lora = LoraConfig(r=8, lora_alpha=16, lora_dropout=0.05, task_type="CAUSAL_LM", fan_in_fan_out=True)
model: Any = get_peft_model(base, lora).to(accel.device()).train()
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)


def loss_of(tokens: torch.Tensor) -> Any:
    return model(input_ids=tokens, labels=tokens).loss


# These numbers are defaults. A flag such as --set training.steps=1000 overrides them.
run = accel.Run(
    model,
    optimizer,
    training,
    collate=collate,
    micro_batch=2,
    global_batch=12,
    steps=40,
    schedule="cosine",
    warmup=4,
    clip_norm=1,
    batch_norm="all",
    weighting="gradient",
)


@run.after_step  # If a worker dies in here, the next start does it again.
def validate(step: accel.Step) -> None:
    if step.number % arguments.evaluate_every == 0 or step.number == step.total:
        perplexity = math.exp(run.evaluate(loss_of, held_out, name="held_out_loss"))
        run.log("perplexity", perplexity)
        run.save_best(perplexity)
        if run.rank == 0:
            print(f"step {step.number}: perplexity {perplexity:.2f}")


with run:
    for step in run:  # This resumes, saves and stops by itself.
        for tokens in step:  # These are this worker's micro-batches.
            step.backward(loss_of(tokens), weight=tokens[:, 1:].numel())
        step.update()

# Only a finished run gets here.
if run.rank == 0:
    trained = (each.detach().float().cpu() for each in optimizer.param_groups[0]["params"])
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in trained)).hexdigest()[:16]
    accel.load(model, run.folder / "checkpoints/best")
    model.merge_and_unload().save_pretrained(run.folder / "export")
    tokenizer.save_pretrained(run.folder / "export")
    print(f"done steps={run.steps_done} digest={digest}")
