"""Seq2SeqTrainer in bf16, with gradient checkpointing, loader processes and generation."""

import tiny
import transformers


def pairs(count, seed):
    return [{**each, "labels": each["input_ids"][::-1]} for each in tiny.tokenized(count, seed)]


def measure(prediction):
    return {"tokens": int(prediction.predictions.clip(0).sum()), "seen": len(prediction.label_ids)}


transformers.set_seed(0)
config = transformers.T5Config(
    vocab_size=43, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
)
model, tokenizer = transformers.T5ForConditionalGeneration(config), tiny.tokenizer()
arguments = transformers.Seq2SeqTrainingArguments(
    **tiny.USUAL, num_train_epochs=2.5, bf16=True, gradient_checkpointing=True,
    dataloader_num_workers=1, eval_strategy="epoch", save_strategy="epoch",
    predict_with_generate=True, generation_max_length=5,
)  # fmt: skip
trainer = transformers.Seq2SeqTrainer(
    model,
    arguments,
    data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model),
    train_dataset=pairs(23, 0),
    eval_dataset=pairs(10, 1),
    compute_metrics=measure,
)
trainer.train()
tiny.report(trainer)
