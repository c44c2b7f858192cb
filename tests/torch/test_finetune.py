"""examples/finetune.py, with distilgpt2 from the model hub."""

import os
import signal

from e2e.saved_runs import replaced, resumes
from harness import ROOT, TORCH_PYTHON, json_lines, preloading, settings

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

# Kills whoever is about to finish the first file of a model, which is rank 0 with the best one.
DIES_IN_THE_WRITING = r"""
#include <fcntl.h>
#include <fnmatch.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int fd) {
    char name[32], path[4096] = "";
    snprintf(name, sizeof name, "/proc/self/fd/%d", fd);
    readlink(name, path, sizeof path - 1);
    if (fnmatch("*/.accel-writing-*/model*", path, 0) == 0 &&
        open("died", O_CREAT | O_EXCL, 0666) >= 0)
        raise(SIGKILL);
    return syscall(SYS_fsync, fd);
}
"""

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
    # The model has been downloaded by now.
    env = {**activated, **preloading(DIES_IN_THE_WRITING, tmp_path / "dies.so")}
    job = finetune(2, "run")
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
