"""endless.py [SAVE_STEPS [FIRST_SAVE]]: Trainer on distilgpt2 with LoRA, until it is stopped. It
resumes from its newest whole checkpoint, and notes its steps and saves in trace.jsonl. Nothing in
it knows of accel."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

RANK, WORKERS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
SAVE_STEPS, FIRST_SAVE = (int(word) for word in [*sys.argv[1:], 0, 0][:2])


def note(what, step):
    line = {"what": what, "step": step, "rank": RANK, "pid": os.getpid(), "time": time.time()}
    with Path("trace.jsonl").open("a") as trace:
        trace.write(json.dumps(line) + "\n")


class Trace(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        note("step", state.global_step)
        if state.global_step < FIRST_SAVE:
            control.should_save = False

    def on_save(self, args, state, control, **_):
        Path(f"out/checkpoint-{state.global_step}/written-by-{RANK}").touch()
        note("save", state.global_step)


def newest_whole_checkpoint():
    """Trainer would take the newest folder, even one that a kill has left unfinished."""
    folders = Path("out").glob("checkpoint-*")
    whole = [str(each) for each in folders if len(list(each.glob("written-by-*"))) == WORKERS]
    return max(whole, key=lambda name: int(name.rpartition("-")[2]), default=None)


# Trainer resumes several CPU workers onto "cpu:0", a device that torch.load does not know.
torch.serialization.register_package(
    11, lambda _: None, lambda storage, device: storage if device.startswith("cpu:") else None
)
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=100_000,
    ddp_find_unused_parameters=False,
    save_strategy="steps" if SAVE_STEPS else "no",
    save_steps=SAVE_STEPS,
    save_total_limit=2,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (3072, 64))]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Trace()])
trainer.train(resume_from_checkpoint=newest_whole_checkpoint())
