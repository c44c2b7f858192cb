"""Trainer with its own loss, metrics, grouping by length, early stopping and the best model."""

import tiny
import torch
import transformers


class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 2.0]))
        return (loss, outputs) if return_outputs else loss


def labelled(count, seed):
    return [{**each, "label": each["input_ids"][0] % 2} for each in tiny.tokenized(count, seed)]


def measure(prediction):
    right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"accuracy": right.mean(), "seen": len(right)}


transformers.set_seed(0)
config = transformers.BertConfig(
    vocab_size=43, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
)
arguments = transformers.TrainingArguments(
    **tiny.USUAL, num_train_epochs=20, train_sampling_strategy="group_by_length",
    eval_strategy="steps", eval_steps=3, save_steps=3, save_total_limit=1,
    load_best_model_at_end=True, include_num_input_tokens_seen="all",
)  # fmt: skip
trainer = Weighted(
    transformers.BertForSequenceClassification(config),
    arguments,
    train_dataset=labelled(37, 0),
    eval_dataset=labelled(11, 1),
    processing_class=tiny.tokenizer(),
    compute_metrics=measure,
    callbacks=[transformers.EarlyStoppingCallback(3, early_stopping_threshold=10)],
)
trainer.train()
trainer.evaluate()
tiny.report(trainer)
