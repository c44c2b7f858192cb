"""examples/finetune.py, with distilgpt2 from the model hub."""

import os
import signal

from e2e.saved_runs import replaced, resumes
from harness import ROOT, TORCH_PYTHON, found, json_lines, settings

# Little enough for a second epoch, under a name that is no pattern.
TEXT = "a licence [1].txt"
RECIPE = settings(training__steps=6, training__micro_batch=1, training__global_batch=3)
EXAMPLE = [
    ROOT / "examples/finetune.py",
    TEXT,
    "--block",
    24,
    "--held-out",
    3,
    "--evaluate-every",
    2,
]

EXPORTED_PERPLEXITY = f"""
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokens = AutoTokenizer.from_pretrained("run/export")(open("{TEXT}").read())["input_ids"]
blocks = torch.tensor(tokens[: 3 * 24]).view(3, 24)
print(AutoModelForCausalLM.from_pretrained("run/export")(blocks, labels=blocks).loss.exp().item())
"""


def test_it_has_one_digest_and_equal_metrics_and_exports_its_best_model(
    launch, start, activated, tmp_path
):
    env = {**activated, "HF_HUB_OFFLINE": "0"}
    (tmp_path / TEXT).write_text(" ".join((ROOT / "LICENSE").read_text().split()[:260]))

    def finetune(n, folder):
        return launch("-n", n, "--run-dir", folder, *RECIPE, *EXAMPLE, env=env)

    def outcome(job, folder):
        return job.finish().digest, (tmp_path / folder / "metrics.jsonl").read_text()

    alone = outcome(finetune(1, "one"), "one")
    env = activated  # the model has been downloaded by now
    job = finetune(2, "run")
    unfinished = "run/checkpoints/.accel-writing-*/model*.safetensors"
    job.until(lambda: found(tmp_path, unfinished), "the best model's writing")
    os.kill(job.workers()[0], signal.SIGKILL)
    job.says("step 4: perplexity")
    os.kill(job.workers()[1], signal.SIGKILL)
    assert outcome(job, "run") == alone
    assert len(resumes(job)) == 1 and replaced(job) == [1]

    lines = json_lines(tmp_path / "run/metrics.jsonl")
    perplexities = [line["user"]["perplexity"] for line in lines if line["user"]]
    assert len(perplexities) == 3
    assert lines[-1]["epoch"] > 0
    assert min(perplexities) < perplexities[0]
    exported = float(start(TORCH_PYTHON, "-c", EXPORTED_PERPLEXITY, env=env).finish().out)
    assert abs(exported / min(perplexities) - 1) < 1e-4
