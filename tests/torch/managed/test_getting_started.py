"""accel-getting-started(7): its commands run as typed, and print what the page shows."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass, field

from e2e.manual import examples
from harness import CTL, ROOT, Job, json_lines

PAGE = "accel-getting-started.7"
SCRIPT = ROOT / "examples/trainer.py"
RUN_FOLDER = "broken"
STATUS_AFTER_A_STOP = 143

NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
PHASE = "(?:data|compute|waiting|exchange|update|checkpoint|evaluation)"

# What differs from one run to the next, and what stands for it on both sides of a comparison.
VARYING = [
    (r"digest=\w{16}", "digest=DIGEST"),
    (r"\(\S+, pid \d+\)", "(HOST, pid PID)"),
    (rf'at step \d+ in "{PHASE}"', "at step STEP in PHASE"),
    (r"(resuming from|rejoined at) step \d+", r"\1 step STEP"),
    (r"step \d+ is saved", "step STEP is saved"),
    (rf"(after|in|absent for) {NUMBER} (s|min)\b", r"\1 TIME"),
    (r"\d+% of the time", "SHARE of the time"),
    (r"^\d{4}-\d\d-\d\dT[\d:]{8}", "DATE"),
    (rf"'(loss|grad_norm)': '{NUMBER}'", r"'\1': FIGURE"),
    (rf"loss from {NUMBER} to {NUMBER}", "loss from FIGURE to FIGURE"),
    # In accel-ctl status: the progress, whose speed is not known at first, and a rank's row.
    (rf"^step \d+/(\d+)  loss {NUMBER}  lr {NUMBER}(  .* samples/s  .* left)?$", r"step STEP/\1"),
    (rf"^( +\d)  \S+ +\d+  {PHASE} +\d+( +\d+%){{8}}$", r"\1 ROW"),
]

# Lines that may come anywhere: by the clock, or because the machine is busy or has few cores.
ASIDE = re.compile(r"accel-launch: (step \d+/\d+  loss|.* times as long|.* are confined to)")

# The training takes only seconds, so a job could end before it has been steered. With this as its
# sitecustomize, every worker waits after HOLD_AFTER steps, until the job is asked to stop or the
# file HOLD_UNTIL exists.
HOLDING = f"""
import os, sys, time
from pathlib import Path

exec(Path({str(ROOT / "tests/torch/scripts/sitecustomize.py")!r}).read_text())

def hold(*_):
    from accel._native.session import Session

    session, release = Session.current, Path(os.environ["HOLD_UNTIL"])
    if session.lib.accel_steps_done(session.handle) != int(os.environ["HOLD_AFTER"]):
        return
    release.with_suffix(".reached").touch()
    while not release.exists() and not session.lib.accel_stop_is_pending(session.handle):
        time.sleep(0.01)

class AtTheModelsImport:
    # Importing torch any sooner would change the order in which accel and the libraries load.
    def find_spec(self, name, path, target=None):
        if name == "transformers.models.gpt2.modeling_gpt2":
            sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(hold)

sys.meta_path.insert(0, AtTheModelsImport())
"""


@dataclass
class Command:
    typed: str
    shown: list[str] = field(default_factory=list)
    job: Job | None = None

    @property
    def trains(self):
        return self.typed.startswith("accel-launch")


def commands_in(blocks):
    """A block that begins without a command shows more output of the latest accel-launch."""
    commands = []
    for block in blocks:
        speaker = next((each for each in reversed(commands) if each.trains), None)
        for line in block.splitlines():
            if line.startswith("$ "):
                commands.append(speaker := Command(line.removeprefix("$ ")))
            else:
                speaker.shown.append(line)
    return commands


def steady(line):
    for pattern, name in VARYING:
        line = re.sub(pattern, name, line)
    return line.rstrip()


def check_output(command, output):
    """`...` stands for any lines, or at the end of a line for the rest of it."""
    real = "".join(f"{steady(line)}\n" for line in output.splitlines() if not ASIDE.match(line))
    pattern = ""
    for line in command.shown:
        if line == "...":
            pattern += r"(?:.*\n)*?"
        elif line.endswith(" ..."):
            pattern += re.escape(steady(line.removesuffix("..."))) + r".*\n"
        else:
            pattern += re.escape(steady(line)) + r"\n"
        assert re.match(pattern, real), f"`{command.typed}` did not print\n{line}\nbut\n{output}"
    assert re.fullmatch(pattern, real), f"`{command.typed}` printed more than is shown:\n{output}"


def digests_in(texts):
    return [digest for text in texts for digest in re.findall(r"digest=(\w+)", text)]


class Reader:
    """Has two terminals: one that trains, and one for the commands that steer that job."""

    def __init__(self, start, environment, folder):
        self._start, self._holds = start, folder / "holds"
        self._holds.mkdir()
        (self._holds / "sitecustomize.py").write_text(HOLDING)
        path = f"{self._holds}:{environment['PYTHONPATH']}"
        self._environment = {**environment, "PYTHONPATH": path}
        self._metrics = folder / RUN_FOLDER / "metrics.jsonl"
        self._training, self._jobs, self._held_after = None, 0, 0

    @property
    def _release(self):
        return self._holds / f"job-{self._jobs}"

    def _hold_the_next_job(self):
        self._jobs += 1
        # A worker can be replaced only once it has finished a step.
        self._held_after = len(json_lines(self._metrics)) + 2
        self._environment["HOLD_AFTER"] = str(self._held_after)
        self._environment["HOLD_UNTIL"] = str(self._release)

    def _status_shows_the_hold(self):
        status = json.loads(self._start(CTL, "status", "--json", RUN_FOLDER).finish().out)
        return {rank.get("step") for rank in status["ranks"]} == {self._held_after}

    def type(self, command):
        steers = not command.trains and not re.match(r"accel-ctl (report|diff)", command.typed)
        if steers:
            self._training.until(self._release.with_suffix(".reached").exists, "its hold")
            self._training.until(self._status_shows_the_hold, "the launcher saw its hold")
        elif self._training:
            self._release.touch()
            self._training.finish(None)

        if command.trains:
            self._hold_the_next_job()
        # With exec, the process that a failed test kills is the launcher, and not its shell.
        line = f"exec {command.typed}" if command.trains else command.typed
        command.job = self._start("sh", "-c", line, env=self._environment, stderr=subprocess.STDOUT)
        if command.trains:
            self._training = command.job
        else:
            command.job.finish()


def test_the_tutorial_and_the_readme_show_what_happens(managed, start, tmp_path):
    shutil.copy(SCRIPT, tmp_path)
    commands = commands_in(examples(PAGE, "console"))
    reader = Reader(start, managed.env, tmp_path)
    for command in commands:
        reader.type(command)

    statuses = [each.job.finish(None).status for each in commands if each.trains]
    assert statuses == [0, STATUS_AFTER_A_STOP, 0]
    for command in commands:
        check_output(command, command.job.out)

    said = "".join(each.job.out for each in commands)
    assert len(set(re.findall(r"step (\d+) is saved", said))) == 1
    assert re.search(r"(?s)step (\d+) is saved.*resuming from step \1\n", said)

    readme = re.findall(r"(?s)```console\n(.*?)```", (ROOT / "README.md").read_text())
    (excerpt,) = commands_in(readme)
    (original,) = (each for each in commands if each.typed == excerpt.typed)
    check_output(excerpt, original.job.out)

    shown = digests_in(line for each in (*commands, excerpt) for line in each.shown)
    real = digests_in(each.job.out for each in commands)
    assert shown == [shown[0]] * 3
    assert real == [real[0]] * 2


def test_the_tutorial_quotes_the_script():
    (quoted,) = examples(PAGE, "python")
    lines = iter(line.strip() for line in SCRIPT.read_text().splitlines())
    assert [line for line in quoted.splitlines() if line.strip() not in lines] == []
