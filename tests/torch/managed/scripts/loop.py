"""An ordinary Accelerate loop: loop.py OPTION... Nothing in it knows of accel.

"save=N" saves after update N and leaves, "load" resumes, "skip" calls skip_first_batches as well,
"validate" reads a validation batch after every iteration, "scaler" scales the loss, "stream"
trains on an iterable, and "sample" calls the model on the main process alone.
"""

import hashlib
import itertools
import json
import math
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, skip_first_batches
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

OPTIONS = dict((*word.split("="), "")[:2] for word in sys.argv[1:])


class Noisy(Dataset):
    """An epoch ends with a short batch, which is alone in its window."""

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.tensor([index / 50, index % 3]) + torch.randn(2) / 10


class Streamed(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(50).tolist())


set_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
if "scaler" in OPTIONS:  # Accelerate makes one only on a GPU
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
if "stream" in OPTIONS:
    loader = DataLoader(Streamed(), 4)
else:
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=int(OPTIONS.get("loaders", 0)))
held_out = DataLoader(torch.arange(22.0).view(11, 2), 2)
model, optimizer, scheduler, loader, held_out = accelerator.prepare(
    model, optimizer, scheduler, loader, held_out
)
peeked = accelerator.prepare(DataLoader(torch.arange(22.0).view(11, 2), 2))
validation = itertools.chain.from_iterable(itertools.repeat(held_out))
updates, first_epoch, done, per_epoch = 0, 0, 0, math.ceil(13 / 2 / 2)
if "load" in OPTIONS:
    accelerator.load_state("saved")
    updates = int(Path("saved/updates").read_text())
    first_epoch, done = divmod(updates, per_epoch)

for epoch in range(first_epoch, 3):
    model.train()
    skips = "skip" in OPTIONS and epoch == first_epoch
    for x in skip_first_batches(loader, 2 * done) if skips else loader:
        with accelerator.accumulate(model):
            accelerator.backward((model(x) * 4 - x[:, :1]).square().mean())
            if accelerator.sync_gradients and not accelerator.scaler:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                model.module[0].weight.grad += torch.randn(8, 2) / 100
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if "validate" in OPTIONS:
            with torch.no_grad():
                model.eval()(next(validation))
            model.train()
        updates += accelerator.sync_gradients
        if accelerator.sync_gradients:  # an evaluation that is cut short starts from the top
            first = accelerator.gather(next(iter(peeked)))
            assert first[0, 0] == 0
        if accelerator.sync_gradients and str(updates) == OPTIONS.get("save"):
            if accelerator.is_main_process:
                accelerator.save_state("saved")
                Path("saved/updates").write_text(str(updates))
            accelerator.wait_for_everyone()
            accelerator.end_training()
            sys.exit()

    if "sample" in OPTIONS and accelerator.is_main_process and epoch < 2:
        with torch.no_grad():  # in training mode, so this rank's statistics move
            model.module(torch.randn(4, 2))

model.eval()
seen, losses = [], []
for x in held_out:
    with torch.no_grad():
        seen += accelerator.gather(x[:, 0]).tolist()
        losses += accelerator.gather_for_metrics(model(x).mean().repeat(2)).tolist()
state = accelerator.unwrap_model(model).state_dict()
weights = b"".join(each.numpy().tobytes() for each in state.values())
print(f"digest={hashlib.sha256(weights + json.dumps(losses).encode()).hexdigest()[:16]}")
accelerator.print(f"updates={updates} ticks={scheduler.scheduler.last_epoch} losses={len(losses)}")
accelerator.print(f"tracked={state['1.num_batches_tracked']}")
accelerator.print("in order:", seen == list(range(0, 22, 2)))
accelerator.end_training()
