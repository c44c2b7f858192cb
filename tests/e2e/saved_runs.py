"""What the tests of saving share: the scripted trainer, and looking into its run folder."""

import json
import re
import struct

from harness import json_lines, settings, worker

MISHAP = worker("mishap")
FAULTY_DISK = worker("faulty_disk")

# A length for runs that a test stops. It then learns how far they got.
ENDLESS = 10**9
RESTARTS = {"supervisor__recovery": "restart"}
SHARDED = {"training__shard": "optimizer"}


class Run:
    """A run folder, in which jobs can be started again and again."""

    def __init__(self, launch, folder, name="run"):
        self.launch = launch
        self.folder = folder
        self.path = folder / name
        self.checkpoints = self.path / "checkpoints"

    def start(self, *script, n=2, program=MISHAP, wrapper=(), **values):
        """The keywords that are left over are settings."""
        flags = ["--run-dir", self.path, "-n", n, *settings(**values)]
        return self.launch(*flags, *wrapper, program, "log=1", *script)

    def stop_at(self, step, *script, **options):
        return self.start(f"at=boundary:0:{step}:stop", *script, **options).finish()

    def unbroken(self, *script, n=1, **values):
        """Another run, finished and with its `digest`, to which nothing happened."""
        count = len(list(self.folder.glob("unbroken-*")))
        other = Run(self.launch, self.folder, f"unbroken-{count}")
        other.digest = other.start(*script, n=n, **values).finish().digest
        return other

    def ends_unbroken(self, job, *script, **options):
        """Checks a job's end against an unbroken run with these arguments."""
        digest = job.finish().digest
        other = self.unbroken(*script, **options)
        assert digest == other.digest, job.err
        assert self.metrics() == other.metrics(), job.err

    def is_saved_at(self, step):
        """Checks that the newest checkpoint and the metrics are an unbroken run's at this step."""
        other = self.unbroken(training__steps=step)
        assert self.latest() == step, (self.latest(), step)
        assert self.tensors(step) == other.tensors(step)
        assert self.metrics() == other.metrics()

    def names(self):
        return sorted(path.name for path in self.checkpoints.iterdir())

    def steps(self):
        return sorted(int(name[5:]) for name in self.names() if re.fullmatch(r"step-\d+", name))

    def latest(self):
        return int((self.checkpoints / "latest").readlink().name.removeprefix("step-"))

    def manifest(self, step):
        return json.loads((self.checkpoints / f"step-{step}/manifest.json").read_text())

    def tensors(self, step):
        folder = self.checkpoints / f"step-{step}"
        return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}

    def values(self, step):
        """Each tensor's bytes by its name, whichever part holds it."""
        found = {}
        for content in self.tensors(step).values():
            (size,) = struct.unpack_from("<Q", content)
            header, data = json.loads(content[8 : 8 + size]), content[8 + size :]
            del header["__metadata__"]
            assert not header.keys() & found.keys()
            found |= {name: data[slice(*entry["data_offsets"])] for name, entry in header.items()}
        return found

    def metrics(self):
        return (self.path / "metrics.jsonl").read_bytes()

    def steps_in_metrics(self):
        return [line["step"] for line in json_lines(self.path / "metrics.jsonl")]

    def events(self, kind):
        return [event for event in json_lines(self.path / "events.jsonl") if event["event"] == kind]

    def commits(self):
        return [(event["step"], event["kind"]) for event in self.events("checkpoint")]

    def contents(self):
        """Every byte that a refused start must leave alone."""
        paths = [*self.checkpoints.rglob("*"), self.path / "metrics.jsonl"]
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def await_hold(self, job, step, *ranks):
        marks = [self.folder / f"hold-{rank}-{step}" for rank in ranks]
        job.until(lambda: all(mark.exists() for mark in marks), f"the hold at step {step}")

    def release(self, step):
        (self.folder / f"go-{step}").touch()

    def trace_size(self):
        """How many lines trace=1 has written: one for each worker and step."""
        trace = self.folder / "trace"
        return trace.stat().st_size // 20 if trace.exists() else 0

    def await_progress(self, job, lines):
        target = self.trace_size() + lines
        job.until(lambda: self.trace_size() >= target, "progress")


def resumes(job):
    """The steps from which the job's attempts went on."""
    return [int(step) for step in re.findall(r"resuming from step (\d+)", job.err)]


def tallies(*jobs):
    """The bytes that each rank has read, and those that it has written, with tally=1."""
    found = re.findall(r"rank=(\d+) read=(\d+) written=(\d+)", "".join(job.out for job in jobs))
    _, read, written = zip(*sorted(tuple(map(int, row)) for row in found), strict=True)
    return read, written


def digests(job):
    """Those that the ranks of a job have printed by its end."""
    return set(re.findall(r"digest=(\w+)", job.finish().out))


def replaced(job):
    """The ranks whose replacements have joined the others, in that order."""
    return [int(rank) for rank in re.findall(r"rank (\d+) has rejoined", job.err)]
