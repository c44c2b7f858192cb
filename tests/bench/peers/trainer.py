"""Trainer on distilgpt2, until it is stopped. It resumes from its newest whole checkpoint, and
notes its steps and saves in trace.jsonl. Nothing in it knows of accel."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

RANK, WORKERS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
parser = argparse.ArgumentParser()
parser.add_argument("--lora", action="store_true")
for name in ("batch", "tokens", "accumulation"):
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--save-at", type=int, nargs="*", default=[], metavar="STEP")
parser.add_argument("--save-every", type=int, metavar="STEPS")
options = parser.parse_args()


def note(what, step):
    line = {"what": what, "step": step, "rank": RANK, "pid": os.getpid(), "time": time.time()}
    with Path("trace.jsonl").open("a") as trace:
        trace.write(json.dumps(line) + "\n")


class Trace(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        note("begin", state.global_step)

    def on_step_end(self, args, state, control, **_):
        note("step", state.global_step)
        control.should_save |= state.global_step in options.save_at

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
if options.lora:
    model = get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=options.batch,
    gradient_accumulation_steps=options.accumulation,
    max_steps=100_000,
    ddp_find_unused_parameters=False,
    save_strategy="steps" if options.save_every else "no",
    save_steps=options.save_every or 0,
    save_total_limit=2,
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (3072, options.tokens))]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Trace()])
trainer.train(resume_from_checkpoint=newest_whole_checkpoint())
