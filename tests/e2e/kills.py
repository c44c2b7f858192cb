"""SIGKILLs at random moments, for any job that allows recovery in place.

`make test-kills` runs the tests that use this at full length. KILLS_SEED=N picks other moments.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import time

from harness import CTL, json_lines

IN_FULL = bool(os.environ.get("KILLS_IN_FULL"))
SEED = int(os.environ.get("KILLS_SEED", "1"))
MANY_RESTARTS = {"supervisor__max_restarts": 10_000}
RANK_0_IN_HOOKS = "rank 0 was lost in a step's hooks"


def kill_count(usually, in_full):
    return in_full if IN_FULL else usually


def kinds(usually, in_full):
    return [usually, *in_full] if IN_FULL else [usually]


def reasons_for_restarts(folder):
    texts = [event.get("text", "") for event in json_lines(folder / "events.jsonl")]
    return [line.strip() for text in texts for line in text.splitlines() if "in place" in line]


class Killer:
    """`job` is the coordinator of the run in `folder`."""

    def __init__(self, job, folder, step_s):
        self.job, self.folder, self.step_s = job, folder, step_s
        self.chance = random.Random(SEED)
        self.kills = self.survived = 0

    def status(self):
        answer = subprocess.run([CTL, "status", "--json", self.folder], capture_output=True)
        return json.loads(answer.stdout) if answer.returncode == 0 else {}

    def _pids_once_past(self, step, dead):
        status = self.status()
        ranks = status.get("ranks", [])
        pids = [rank["pid"] for rank in ranks]
        is_whole = status.get("state") == "running" and not dead & set(pids)
        return is_whole and all(rank.get("step", 0) > step for rank in ranks) and pids

    def await_training(self, dead=frozenset()):
        """Waits until every rank has finished a step with the others, and gives their pids."""
        self.job.until(lambda: self._pids_once_past(0, dead), "all workers")
        step = max(rank.get("step", 0) for rank in self.status().get("ranks", [{}]) or [{}])
        return self.job.until(lambda: self._pids_once_past(step + 1, dead), "their steps")

    def _kill_soon(self, pid):
        time.sleep(self.chance.uniform(0, self.step_s))  # a random moment, not a wait
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def kill_one(self):
        before = self.await_training()
        victim = self.chance.choice(before)
        self._kill_soon(victim)
        after = self.await_training({victim})
        self.kills += 1
        self.survived += set(before) - set(after) == {victim}

    def kill_several(self, times):
        """Each takes whichever process has that rank by then, even one that is still joining."""
        workers, dead = len(self.await_training()), set()
        for _ in range(times):
            if pid := self.job.workers().get(self.chance.randrange(workers)):
                self._kill_soon(pid)
                dead.add(pid)
        self.await_training(dead)

    def kill(self, count):
        """Returns the share of the kills after which all other workers had kept their pids.

        A kill of rank 0 in its hooks must restart all workers. How seldom that happens shows only
        at full length, so a short test excuses those kills.
        """
        for _ in range(count):
            self.kill_one()
        reasons = reasons_for_restarts(self.folder)
        print(f"{self.kills} kills, the others kept their pids after {self.survived}: {reasons}")
        excused = 0 if IN_FULL else sum(RANK_0_IN_HOOKS in reason for reason in reasons)
        return (self.survived + excused) / self.kills
