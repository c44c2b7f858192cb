"""A Python user gets the runtime's messages in Python's words, and stacks with Python's frames."""

import re

from harness import CTL, ROOT


def test_a_mismatch_names_no_c_function_in_the_exception_or_the_summary(python):
    job = python(
        """
        model = nn.Linear(1, 1)
        data = torch.ones(8, 1)
        with accel.Run(model, torch.optim.SGD(model.parameters(), 0.1), data, micro_batch=2) as run:
            for step in run:
                for x in step:
                    step.backward(model(x).mean())
                step.update()
                if run.rank == 1:
                    run.save_as("alone")
        """,
        n=2,
    ).finish(1)
    assert (
        "is in the start of the next step (after step 1), but rank 1 is in saving a named"
        in job.err
    )
    assert not re.search(r"failed.*accel_[a-z]|Error: .*accel_[a-z]", job.err)


def test_every_call_that_can_fail_has_words(python):
    job = python(
        """
        from accel._native import library, wording
        worded = {each.decode() for each in wording.WORDS}
        print(*{f"accel_{name}" for name in library._FUNCTIONS} - worded)
        """
    ).finish()
    sources = "".join(path.read_text() for path in (ROOT / "runtime/api").glob("*.c"))
    for name in job.out.split():
        body = re.search(rf"(?ms)^\w[^\n]*\b{name}\(.*?^}}", sources)[0]
        # This one asks only whether the run has started, which it has before Python can call it.
        assert "__func__" not in body or name == "accel_stop_is_pending", name


def test_stacks_show_a_live_runs_python_frames(python, start, tmp_path):
    job = python(
        """
        import time
        def dawdle():
            print("dawdling")
            while not os.path.exists("go"):
                time.sleep(0.01)
        model = nn.Linear(1, 1)
        with accel.Run(model, torch.optim.SGD(model.parameters(), 0.1), [1], micro_batch=1):
            dawdle()
        """,
        n=1,
    )
    job.says("dawdling")
    for _ in range(2):
        stacks = start(CTL, "stacks", "run").finish().out
        assert len(re.findall(r'File ".*program0.py", line \d+ in dawdle', stacks)) == 1
        assert "and in native code:" in stacks
    (tmp_path / "go").touch()
    job.finish()
