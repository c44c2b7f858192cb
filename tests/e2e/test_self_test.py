"""`accel-config test` says what it has checked, and what it has not."""

import re

import pytest

from e2e.loopback import TOKEN
from harness import preloading

PASSED = "their sums are right"
# Whatever is timed between two readings of the clock takes 1 ms longer.
SLOWNESS = """
#include <dlfcn.h>
#include <time.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    nanosleep(&(struct timespec){.tv_nsec = 1000000}, 0);
    return ((int (*)(clockid_t, struct timespec *))dlsym(RTLD_NEXT, "clock_gettime"))(clock, now);
}
"""


def test_a_file_for_slurm_is_not_called_sound_outside_it(config, tmp_path):
    text = "[slurm]\nnodes = 64\ngpus_per_node = 8\npartition = big\n[cluster]\nnodes = 60:64\n"
    (tmp_path / "big.ini").write_text(text)
    said = config("-c", "big.ini", "test").finish().out
    assert "NOT CHECKED: the 64 nodes of 8 GPUs" in said
    assert re.search("salloc --nodes=64 .*gpu:8 .*=big accel-config test -c big.ini\n", said)
    assert "sound" not in said
    assert PASSED not in said


def test_hidden_output_is_no_pass(config):
    said = config("test", "--redirects", 3).finish().out
    assert "NOT CHECKED" in said
    assert PASSED not in said


def test_the_settings_of_a_real_run_neither_fail_it_nor_run_their_hooks(config, tmp_path):
    text = "[training]\nshard = optimizer\nskip_steps = 1\n[hooks]\non_end = touch paged\n"
    (tmp_path / "accel.ini").write_text(text)
    assert PASSED in config("test", "-n", 2).finish().out
    assert not (tmp_path / "paged").exists()


@pytest.mark.mpi
@pytest.mark.heavy  # A sanitized worker is too slow for the slowed one to stand out.
def test_machines_that_meet_by_hand_are_compared(config, meeting, tmp_path):
    slow = preloading(SLOWNESS, tmp_path / "slow.so")
    slowing = [f"--set=env.{name}={value}" for name, value in slow.items()]
    jobs = [
        config("test", *meeting.flags(2), "--node-rank", rank, *flags, env={"ACCEL_TOKEN": TOKEN})
        for rank, flags in enumerate([[], slowing])
    ]
    assert re.search(r"slow, on \S+ CPU: .* where the others reach", jobs[1].finish(1).out)
    assert PASSED not in jobs[1].out
    assert "sound, on" in jobs[0].finish(None).out
