"""The mean gradient: its bits, its weighting, its buffers, and steps that must be skipped."""

import random
import re

import numpy as np
import pytest

from e2e.tabular import (
    BF16,
    F16,
    F32,
    batch_sum,
    batching,
    mixed_table,
    reference_mean,
    table,
    train_fixture,  # noqa: F401
    tree_sum,
)
from harness import json_lines, settings, worker

IN_ORDER = {"training__shuffle": "off"}


@pytest.mark.parametrize("seed", range(40))
def test_each_sample_counts_once_and_the_mean_is_the_reference_sum_bit_for_bit(train, seed):
    draw = random.Random(seed)
    micro_batch, workers = draw.randint(1, 5), draw.randint(1, 9)
    global_batch = draw.randint(micro_batch, 40 * micro_batch)
    samples = draw.randint(1, 3 * global_batch)
    rows = mixed_table(samples, draw.choice([1, 15, 17, 1024, 1025, draw.randint(1, 12000)]), seed)
    recipe = batching(micro_batch, global_batch, training__epochs=2, training__seed=seed)
    run = train(rows, workers, overwrites=seed % 2, own=seed % 3 == 0, **recipe)

    for epoch in range(2):
        assert sorted(run.samples(epoch)) == list(range(samples))
    assert len(run.means) == len(run.metrics) == 2 * -(-samples // global_batch)
    for mean, line in zip(run.means, run.metrics, strict=True):
        batches = run.batches(line["step"])
        assert mean.tobytes() == reference_mean(rows, batches).tobytes()
        weight, loss = tree_sum([batch_sum(rows, b)[:2].astype(np.float64) for b in batches])
        assert line["loss"] == loss / weight
        assert line["grad_norm"] == pytest.approx(np.linalg.norm(mean.astype(float)), rel=1e-12)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_so_is_a_mean_that_crosses_in_several_stripes(train, workers):
    rows = mixed_table(4, 1_100_000)
    run = train(rows, workers, **batching(1, 4))
    assert run.means[0].tobytes() == reference_mean(rows, run.batches(1)).tobytes()
    norm = np.linalg.norm(run.means[0].astype(float))
    assert run.metrics[0]["grad_norm"] == pytest.approx(norm, rel=1e-12)


def test_clipped_weights_and_metrics_are_the_same_on_any_worker_count(train):
    rows, recipe = mixed_table(50, 9000), batching(2, 22, training__clip_norm=0.5)
    first, *others = (train(rows, n, run=f"on-{n}", **recipe) for n in (1, 2, 3, 7))
    assert min(first.column("grad_norm")) > 0.5
    assert np.linalg.norm(first.means, axis=1) == pytest.approx(0.5, rel=1e-5)
    for other in others:
        assert other.weights.tobytes() == first.weights.tobytes()
        assert other.metrics_bytes == first.metrics_bytes


@pytest.mark.parametrize("workers", [1, 2])
def test_micro_batches_of_1_and_99_tokens_give_the_gradient_of_100(train, workers):
    rows = table([101, 99], weights=[1, 99], losses=[3, 297])
    split = train(rows, workers, run="split", **batching(1, 2))
    whole = train(rows, 1, run="whole", **batching(2, 2))
    assert split.means.tolist() == whole.means.tolist() == [[2]]
    assert split.column("loss") == [3]


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_a_step_without_tokens_is_skipped_and_its_mean_is_zero(train, workers, own):
    rows = table([2, 4, 5, 7, 6, 10], weights=[1, 1, 0, 0, 1, 1])
    run = train(rows, workers, own=own, scheduler__learning_rate=1, **batching(1, 2, **IN_ORDER))
    assert run.column("skipped") == [False, True, False]
    assert run.column("loss") == [0, None, 0]
    assert run.ends("update") == [1, 2, 2]
    assert run.means.tolist() == [[3], [0], [8]]
    assert run.ends("own_bits")[1] == 0
    assert run.weights.tolist() == [-11]


@pytest.mark.parametrize("scale", ["off", 1024])
@pytest.mark.parametrize("workers", [1, 2])
def test_clipping_comes_once_after_the_sum_and_the_unscaling(train, workers, scale):
    recipe = batching(1, 2, training__clip_norm=1, training__loss_scale=scale, **IN_ORDER)
    run = train(table([10, -9.5, 10, 6]), workers, **recipe)
    assert run.means.tolist() == [[0.25], [1]]
    assert run.column("grad_norm") == [0.25, 8]


@pytest.mark.parametrize("reduction", ["exact", "fast"])
@pytest.mark.parametrize("overwrites", [False, True], ids=["zeroed", "overwritten"])
@pytest.mark.parametrize("own", [False, True], ids=["runtime's", "own"])
@pytest.mark.parametrize("kind", [F32, F16, BF16], ids=["f32", "f16", "bf16"])
def test_every_kind_of_buffer_is_summed_in_f32(train, kind, own, overwrites, reduction):
    # Each value fits bf16 and f16 exactly, and each sum fits only f32.
    draw = np.random.default_rng(1)
    gradients = draw.integers(-127, 128, (19, 2100)) * 2.0 ** draw.integers(0, 8, (19, 2100))
    gradients[:, -30:] = np.abs(gradients[:, -30:]) + (gradients[:, -30:] == 0)
    gradients[::3, -30:] = 0
    rows = table(gradients)
    recipe = batching(1, 8, training__reduction=reduction, training__epochs=2)
    options = {"type": kind, "own": own, "overwrites": overwrites, "rare": 30, **recipe}
    for workers in (1, 5):
        run = train(rows, workers, run=f"on-{workers}", **options)
        expected = np.array([reference_mean(rows, run.batches(step)) for step in range(1, 7)])
        assert np.array_equal(run.means, expected)
        if own:
            assert run.ends("own_bits") == [bits_of(value, kind) for value in expected[:, 0]]


def bits_of(value, kind):
    """Rounded to nearest, ties to even."""
    bits = int(value.view(np.uint32))
    if kind == BF16:
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return bits if kind == F32 else int(np.float16(value).view(np.uint16))


def test_the_fast_reduction_repeats_at_one_worker_count(train):
    rows, recipe = mixed_table(60, 3000), batching(1, 20, training__reduction="fast")
    first, second = (train(rows, 3, run=name, **recipe) for name in "ab")
    assert first.means.tobytes() == second.means.tobytes()
    expected = [reference_mean(rows, first.batches(step)) for step in (1, 2, 3)]
    assert np.allclose(first.means, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("reduction", ["exact", "fast"])
@pytest.mark.parametrize("overwrites", [False, True])
def test_an_unused_parameter_adds_zero_and_says_whether_any_rank_used_it(
    train, reduction, overwrites
):
    rare = np.ravel([[8, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 4], [0, 0, 0, 0]])
    recipe = batching(1, 4, training__reduction=reduction, **IN_ORDER)
    run = train(table([[1, value] for value in rare]), 3, rare=1, overwrites=overwrites, **recipe)
    assert run.ends("has_rare") == [1, 0, 1, 0]
    assert run.means.tolist() == [[1, 2], [1, 0], [1, 1], [1, 0]]


@pytest.mark.parametrize("workers", [1, 2])
def test_inf_on_one_rank_skips_the_update_and_halves_the_scale_while_the_data_moves_on(
    train, workers
):
    recipe = batching(1, 2, training__loss_scale="dynamic", **IN_ORDER)
    schedule = {"scheduler__learning_rate": 1, "scheduler__kind": "linear"}
    run = train(table([1, 1, 1, np.inf, 2, 2, 4, 4]), workers, **recipe, **schedule)
    assert run.ends("applied") == [1, 0, 1, 1]
    assert run.column("skipped") == [False, True, False, False]
    assert run.column("lr") == [1, 0.75, 0.75, 0.5]
    assert run.ends("scale") == [65536, 65536, 32768, 32768]
    assert run.samples(0) == list(range(8))
    assert run.weights.tolist() == [-(1 + 0.75 * 2 + 0.5 * 4)]


def test_the_dynamic_scale_falls_until_f16_fits_and_grows_again_across_a_resume(train):
    rows, recipe = table([3, 3]), batching(1, 2, training__loss_scale="dynamic")
    before = train(rows, 2, type=F16, at=1000, training__steps=2004, **recipe)
    after = train(rows, 1, type=F16, training__steps=2004, **recipe)
    scales = before.ends("scale") + after.ends("scale")
    assert scales == [65536, 32768] + [16384] * 2000 + [32768, 16384]
    assert [line["step"] for line in after.metrics if line["skipped"]] == [1, 2, 2003]
    assert after.means[-1].tolist() == [3]


def test_a_fixed_scale_saves_small_f16_gradients_and_stays_after_an_overflow(train):
    recipe = batching(1, 1, training__loss_scale=1024, **IN_ORDER)
    run = train(table([2.0**-20, 100, 1]), type=F16, **recipe)
    assert run.ends("scale") == [1024] * 3
    assert run.ends("applied") == [1, 0, 1]
    assert run.means[[0, 2]].tolist() == [[2.0**-20], [1]]


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_gradient_that_is_not_finite_fails_the_run_with_no_restart(train, value):
    rows = table([[1, 1], [1, 1], [1, 1], [1, value]])
    run = train(rows, 2, status=1, rare=1, supervisor__max_restarts=3, **batching(1, 2, **IN_ORDER))
    assert 'the gradient of "rare" is not finite at step 2' in run.job.err
    assert json_lines(run.run / "events.jsonl")[-1]["restarts"] == 0


def test_overflowing_for_ever_fails_even_with_a_loss_scale(train):
    recipe = batching(1, 1, training__loss_scale="dynamic", training__steps=1000)
    run = train(table([np.nan]), status=1, **recipe)
    assert "not finite at step 100 " in run.job.err


def test_buffers_that_do_not_fit_name_the_bytes_and_the_fast_reduction(launch):
    # The tensor is never touched before the refusal, so it needs no memory behind it.
    flags = settings(training__global_batch=8)
    words = ["open_samples=8", f"tensor_shape={2**42}", "start"]
    job = launch("-n", 2, *flags, worker("calls"), *words).finish(1)
    found = re.search(r"the gradient's buffers on this machine need (\d+) bytes", job.err)
    # Each worker has three partial sums, a little apart, and each block's sum of squares.
    slot, squares = 4 * (2**42 + 1024 + 80), 8 * (2**32 + 1)
    assert int(found[1]) == 2 * (3 * slot + squares)
    assert "training.reduction = fast" in job.err
