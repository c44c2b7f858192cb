"""`accel-config test` names the cards that are wrong or slow."""

import re

from e2e.loopback import TOKEN
from gpu.rig import LIBRARIES

DRIVER = {**LIBRARIES, "STANDIN_GPUS": "4", "STANDIN_TIMED": "1"}


def verdicts(job):
    return re.findall(r"(?m)^(\w+), on \S+ GPU (\d):", job.out)


def test_every_wrong_card_is_named_as_in_the_list(config):
    job = config("test", "--gpus", "1,2,3", env={**DRIVER, "STANDIN_WRONG": " 0 2 "}).finish(1)
    assert verdicts(job) == [("wrong", "1"), ("wrong", "3")]


def test_a_card_that_reports_an_error_is_named(config):
    fault = {"STANDIN_FAULT": "cuLaunchKernel:1:1:fail"}
    job = config("test", "--gpus", "0,1", env={**DRIVER, **fault}).finish(1)
    assert re.search("wrong, on .* GPU 1: .*ECC_UNCORRECTABLE", job.out)


def test_a_slow_card_is_named(config):
    job = config("test", "--gpus", "0,1,2", env={**DRIVER, "STANDIN_SLOW": " 1 "}).finish(1)
    assert verdicts(job) == [("sound", "0"), ("sound", "2"), ("slow", "1")]
    assert "sums are right" not in job.out


def test_a_node_without_cards_among_others_is_named(config, meeting):
    env = {**DRIVER, "ACCEL_TOKEN": TOKEN}
    jobs = [
        config("test", *meeting.flags(2), "--node-rank", rank, flag, env=env)
        for rank, flag in enumerate(["--gpus=0", "--cpu"])
    ]
    assert re.search("wrong, on .* CPU: this worker has no GPU", jobs[1].finish(1).out)
    jobs[0].finish(1)
