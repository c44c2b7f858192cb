"""Trainer in fp16 on a shuffled stream that ends with a whole step, and one that is evaluated."""

import datasets
import tiny
import torch
import transformers


class Halved(transformers.Trainer):
    def compute_loss_context_manager(self):
        return torch.autocast("cpu", torch.float16)  # Accelerate does this only on a GPU


def streamed(count, seed):
    return datasets.Dataset.from_list(tiny.tokenized(count, seed)).to_iterable_dataset(num_shards=2)


trainer = tiny.language_trainer(
    Halved, data=streamed(24, 0).shuffle(seed=1, buffer_size=5), max_steps=10, fp16=True,
    eval_strategy="epoch", save_steps=4,
)  # fmt: skip
trainer.eval_dataset = streamed(10, 1)
with torch.no_grad():  # so that the first steps overflow
    trainer.model.transformer.ln_f.weight.mul_(40)
trainer.train()
tiny.report(trainer)
