"""optimizers.py OPTIMIZER [FOLDER]: trains, perhaps from a folder, and reports optimizer.pt too."""

import hashlib
import sys

import tiny
import torch
import transformers


class Saves(transformers.TrainerCallback):
    """It makes rank 0 save alone, after the ranks have compared their flags."""

    def on_log(self, args, state, control, **_):
        control.should_save |= state.global_step == 4 and state.is_world_process_zero


class Clips(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def describe(value):
    if isinstance(value, dict):
        return sorted((key, describe(each)) for key, each in value.items())
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


kind = sys.argv[1]
optim = {"sgd": "sgd", "adafactor": "adafactor", "adagrad": "adagrad"}.get(kind, "adamw_torch")
trainer = tiny.language_trainer(optim=optim, max_steps=6, save_steps=3)
if kind == "muon":
    matrices = [each for each in trainer.model.parameters() if each.dim() == 2]
    trainer.optimizer = torch.optim.Muon(matrices, 0.02)
trainer.add_callback(Saves())
if kind == "sgd":
    trainer.add_callback(Clips())
trainer.train(*sys.argv[2:])
tiny.report(trainer)
if trainer.is_world_process_zero():
    folder = trainer.args.output_dir
    states = [describe(torch.load(f"{folder}/checkpoint-{step}/optimizer.pt")) for step in (4, 6)]
    print(f"optimizer.pt={hashlib.sha256(repr(states).encode()).hexdigest()[:16]}")
