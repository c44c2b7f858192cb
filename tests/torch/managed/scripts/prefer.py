"""TRL's DPOTrainer, with a reference model that follows the trained one."""

import copy

import datasets
import tiny
from trl import DPOConfig, DPOTrainer


def preferences(count, seed):
    names = "prompt", "chosen", "rejected"
    return datasets.Dataset.from_dict(
        {
            name: [f" {text} " for text in tiny.sentences(count, seed + number)]
            for number, name in enumerate(names)
        }
    )


model = tiny.gpt()
arguments = DPOConfig(
    **tiny.USUAL, max_steps=9, bf16=False, eval_strategy="steps", eval_steps=3, save_steps=3,
    sync_ref_model=True, ref_model_sync_steps=2, max_length=30,
)  # fmt: skip
trainer = DPOTrainer(
    model,
    copy.deepcopy(model),
    arguments,
    train_dataset=preferences(23, 0),
    eval_dataset=preferences(7, 10),
    processing_class=tiny.tokenizer(),
)
trainer.train()
tiny.report(trainer)
