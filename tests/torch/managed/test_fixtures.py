"""What managed scripts saved in each released format still resumes.

The folders come from these two scripts, under --managed on two workers and with no argument.
"""

import pytest

from harness import ROOT

FIXTURES = ROOT / "tests/fixtures/managed-1"

TRAINER = """
import sys
from tiny import *
trainer = language_trainer(max_steps=4, save_steps=2, train_sampling_strategy="group_by_length")
trainer.train(*sys.argv[1:])
report(trainer)
"""
LOOP = """
import sys, torch
from accelerate import Accelerator
torch.manual_seed(len(sys.argv))
accelerator, model = Accelerator(), torch.nn.Linear(1, 1)
loader = torch.utils.data.DataLoader(torch.arange(8.0)[:, None], shuffle=True)
model, _, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
if sys.argv[1:]:
    accelerator.load_state(sys.argv[1])
seen = []
for number, x in enumerate(loader):
    accelerator.backward(model(x).mean())
    model.zero_grad()
    seen += accelerator.gather(x).flatten().int().tolist()
    if number == 1 and not sys.argv[1:]:
        accelerator.save_state("saved")
print("seen", seen)
"""


def test_a_trainers_folder(managed):
    job = managed(TRAINER, FIXTURES / "checkpoint-2", n=1).finish()
    assert "resuming exactly from step 2" in job.err
    assert "not exact" not in job.err
    losses = [entry["loss"] for entry in managed.history("run") if "loss" in entry]
    assert losses == pytest.approx([3.27974, 3.19000], rel=1e-5)


def test_a_saved_state(managed):
    assert "seen [1, 7, 3, 0]" in managed(LOOP, FIXTURES / "saved", n=1).finish().out
