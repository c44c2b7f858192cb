"""Trainer with its own loss, metrics, grouping by length, early stopping and the best model."""

import random

import tiny
import torch
import transformers


class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 2.0]))
        self.log({"own_loss": loss.item()})
        return (loss, outputs) if return_outputs else loss


class Annealed(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    """It sets what no checkpoint holds from what one does, and draws random numbers."""

    epochs = 0

    def state(self):
        return {"args": {}, "attributes": {"epochs": self.epochs}}

    def on_epoch_begin(self, args, state, control, model, optimizer, **_):
        self.epochs += 1
        model.dropout.p = (self.epochs + state.epoch + random.random()) / 10
        optimizer.param_groups[0]["weight_decay"] += 0.1

    def on_step_begin(self, args, state, control, model, **_):
        model.bert.embeddings.dropout.p = random.random() / 2


def labelled(count, seed):
    return [{**each, "label": each["input_ids"][0] % 2} for each in tiny.tokenized(count, seed)]


def measure(prediction):
    right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"accuracy": right.mean(), "seen": len(right), "drawn": random.random()}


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
    callbacks=[transformers.EarlyStoppingCallback(3, early_stopping_threshold=10), Annealed()],
)
trainer.train()
trainer.evaluate()
tiny.report(trainer)
