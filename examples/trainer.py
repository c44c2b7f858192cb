"""An ordinary script for transformers' Trainer, which teaches a tiny GPT-2 to count.

    accel-launch --managed -n 2 examples/trainer.py

It imports nothing of accel's, and downloads nothing. accel-getting-started(7) is built on it.
"""

import argparse
import hashlib

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

NUMBERS = 100
LENGTH = 16


def counting(first: int, stride: int) -> dict[str, torch.Tensor]:
    """One sample, such as 7, 10, 13, 16 and so on. After 99 comes 0."""
    tokens = (first + stride * torch.arange(LENGTH)) % NUMBERS
    return {"input_ids": tokens, "labels": tokens}


def digest(model: torch.nn.Module) -> str:
    """A short hash of the weights, which changes if a single bit of them does."""
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    return hashlib.sha256(weights).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description="Teaches a tiny GPT-2 to count.")
    parser.add_argument("--steps", type=int, default=400, help="how many updates to make")
    steps = parser.parse_args().steps

    set_seed(0)  # before the model is made, so that every run starts from the same weights
    config = GPT2Config(
        vocab_size=NUMBERS,
        n_positions=LENGTH,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config)
    samples = [counting(first, stride) for first in range(NUMBERS) for stride in range(1, 7)]
    arguments = TrainingArguments(
        output_dir="out",
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        learning_rate=1e-2,
        logging_steps=100,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(model, arguments, train_dataset=samples)
    trainer.train()
    if trainer.is_world_process_zero():
        print(f"steps={trainer.state.global_step} digest={digest(model)}")


if __name__ == "__main__":
    main()
