"""trainer.py ACCUMULATION full|lora: Trainer on distilgpt2. Nothing in it knows of accel."""

import itertools
import statistics
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

WARM_UP, TIMED = 2, 6


class Clock(TrainerCallback):
    def on_step_begin(self, *_, **__):
        starts.append(time.perf_counter())


starts = []
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
if sys.argv[2] == "lora":
    model = get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=int(sys.argv[1]),
    max_steps=WARM_UP + TIMED + 1,
    ddp_find_unused_parameters=False,
    save_strategy="no",
    use_cpu=True,
    report_to=[],
    disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (256, 64))]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])
trainer.train()
if trainer.is_world_process_zero():
    print(f"step={statistics.median(b - a for a, b in itertools.pairwise(starts[WARM_UP:]))} ")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
