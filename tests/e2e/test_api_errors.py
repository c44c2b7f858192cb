"""Wrong use of accel.h gives an error that says what was expected, and the header's ABI."""

import re
import subprocess

import pytest

from harness import BUILD, ROOT, worker

HEADER = ROOT / "runtime/include/accel.h"
IN_STEP = "start next_step"
IN_BATCH = f"{IN_STEP} next_batch"
STEP = "next_step next_batch add next_batch add"
BEFORE_SYNC = f"start {STEP}"
ENDED = f"start {STEP} sync {STEP} sync next_step"


@pytest.fixture
def outcome(start):
    def of(words, status=1):
        return start(worker("calls"), *words.split()).finish(status).out.strip()

    return of


@pytest.mark.parametrize(
    ("before", "call", "expected"),
    [
        ("", "next_step", "start"),
        ("", "peek", "start"),
        ("", "eval_begin", "start"),
        ("", "request", "start"),
        ("start", "next_batch", "next_step"),
        ("start", "sync", "next_step"),
        ("start", "log", "next_step"),
        ("start", "learning_rate", "next_step"),
        (IN_STEP, "gradient", "next_batch"),
        (IN_STEP, "add", "next_batch"),
        (IN_STEP, "end_of_stream", "next_batch"),
        (IN_STEP, "next_step", "next_batch"),
        (f"{IN_BATCH} add", "sync", "next_batch"),
        (IN_BATCH, "next_batch", "add"),
        (IN_BATCH, "sync", "add"),
        (f"{IN_BATCH} add next_batch", "sync", "add"),
        (BEFORE_SYNC, "next_step", "sync"),
        (BEFORE_SYNC, "mean_gradient", "sync"),
        (BEFORE_SYNC, "has_gradient", "sync"),
        (f"{BEFORE_SYNC} sync", "sync", "next_step"),
        (f"{BEFORE_SYNC} sync", "next_batch", "next_step"),
        (ENDED, "next_batch", "close"),
        (ENDED, "request", "close"),
        ("start", "eval_next", "eval_begin"),
        ("start", "eval_end", "eval_begin"),
        ("start eval_begin", "eval_add", "eval_next"),
        ("start eval_begin", "eval_end", "eval_next"),
        ("start eval_begin", "eval_begin", "eval_next"),
        ("start eval_begin eval_next", "eval_next", "eval_add"),
        ("start eval_begin eval_next eval_add", "next_step", "eval_end"),
    ],
)
def test_a_call_out_of_order_names_the_one_expected(outcome, before, call, expected):
    message = f"result -1: accel_{call} was called where accel_{expected} was expected"
    assert outcome(f"{before} {call}") == message


@pytest.mark.parametrize("call", ["start", "parameter", "default", "group_factor"])
def test_setting_up_after_the_start_is_refused(outcome, call):
    assert f"accel_{call} cannot be called once accel_start has been" in outcome(f"start {call}")


def test_closing_inside_the_loop_fails_and_says_how_to_end_early(outcome):
    message = "accel_close was called where accel_sync was expected; to end early, call accel_req"
    assert message in outcome(BEFORE_SYNC)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("open_samples=0", "`samples` is 0"),
        ("open_flags=2", "flags that this runtime lacks"),
        ("open_size=-8", "`size` must be sizeof(accel_options), but is 56"),
        ("open_size=100000", "`size` must be sizeof(accel_options)"),
        ("open_size=8 open_unknown=1", "a field of accel_options that accel"),
        ("tensor_size=-8", "`size` must be sizeof(accel_tensor_spec)"),
        ("tensor_unknown", "a field of accel_tensor_spec that accel"),
        ("bytes_size=-8", "`size` must be sizeof(accel_bytes_spec)"),
        ("tensor_twice", '"w" is registered twice'),
        ("tensor_no_data", '"x" has no data'),
        ("tensor_shape=1e18", "over the limit of 64 TiB"),
        ("tensor_type=10", '"x" has the unknown type 10'),
        ("tensor_gradient_type=3", "must be F32, F16 or BF16"),
        ("tensor_scope=1", '"x" has a gradient, so it must be replicated'),
        ("default=0", 'did you mean "seed"?'),
        ("group_factor=-1", "a factor of 0 or more"),
        ("broadcast=1", "the root 1, but the ranks are 0 to 0"),
        ("start peek=65537", "at most 65536 micro-batches ahead"),
        ("start request=3", "does not know the request 3"),
        (f"{IN_STEP} learning_rate=4096", "a group below 4096"),
        (f"{IN_STEP} log=0", "is no name for a logged value"),
        (f"{IN_BATCH} state_gradient", '"m", which has no gradient'),
        (f"{IN_BATCH} gradient_ready gradient", '"w" after accel_gradient_ready'),
        (f"{IN_STEP} gradient_ready", "accel_gradient_ready was called where"),
        (
            f"open_samples=-1 {IN_BATCH} gradient gradient_ready end_of_stream=0",
            "found no items, but accel_gradient_ready has given a gradient",
        ),
        (f"{IN_BATCH} add=-1", "a weight of 0, or from 1e-15 to 1e15, not -1"),
        (f"{IN_BATCH} add=nan", "a weight of 0, or from 1e-15 to 1e15, not nan"),
        (f"{IN_BATCH} end_of_stream=0", "needs a run opened with samples = ACCEL_STREAM"),
        (f"open_samples=-1 {IN_BATCH} end_of_stream=1", "but 1 of 1 items were found"),
        (
            f"open_samples=-1 {IN_BATCH} end_of_stream=0 add=0 next_batch add sync",
            "the stream had items after its end",
        ),
    ],
)
def test_a_bad_argument_is_named(outcome, words, message):
    said = outcome(words)
    assert said.startswith("result -1: ")
    assert message in said


def test_a_later_releases_larger_structs_work_while_their_new_fields_are_zero(outcome):
    assert outcome(f"open_size=8 tensor_size=8 {ENDED}", status=0) == "result 0"


EVERY_CALL = (
    f"default group_factor parameter bytes_size=0 {IN_BATCH} gradient end_of_stream log peek add"
    " sync mean_gradient has_gradient learning_rate request eval_begin eval_next eval_add eval_end"
    " gradient_ready barrier sum max broadcast gather"
)


@pytest.mark.parametrize("mistake", ["open_samples=0", "tensor_twice", "start sync"])
def test_the_first_error_sticks_through_every_later_call(outcome, mistake):
    assert outcome(f"{mistake} {EVERY_CALL}") == outcome(mistake)


def test_every_call_accepts_a_null_run(outcome):
    assert outcome(f"open_null=1 {EVERY_CALL}").startswith("result -1")


def test_one_ranks_mistake_ends_the_job_with_its_message_and_no_restart(launch):
    words = f"{IN_BATCH} add 1:next_step sync".split()
    job = launch("-n", 2, "--max-restarts", 3, worker("calls"), *words).finish(1)
    assert "accel_next_step was called where accel_sync was expected" in job.err
    assert job.out.count("result -1") == 1


def test_the_library_exports_exactly_the_headers_functions():
    command = ["nm", "--dynamic", "--defined-only", BUILD / "lib/libaccel.so"]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    symbols = [line.split()[1:] for line in listing.splitlines()]
    exported = {name.partition("@")[0] for kind, name in symbols if kind != "A"}
    headers = HEADER.read_text() + (HEADER.parent.parent / "api/managed.h").read_text()
    assert exported == set(re.findall(r"^(?!template)\w.*?\b(accel_\w+)\(", headers, re.MULTILINE))


@pytest.mark.parametrize(
    ("compiler", "language", "standard"), [("cc", "c", "c99"), ("c++", "c++", "c++11")]
)
def test_a_program_in_c99_or_cxx_builds_with_the_header_alone(
    start, tmp_path, compiler, language, standard
):
    source = '#include "accel.h"\nint main(void) { return accel_exit_status(ACCEL_OK); }\n'
    (tmp_path / "source").write_text(source)
    strict = [f"-std={standard}", "-pedantic-errors", "-Wall", "-Wextra", "-Werror"]
    paths = [f"-I{HEADER.parent}", f"-L{BUILD}/lib"]
    start(compiler, *strict, *paths, "-x", language, "source", "-laccel").finish()
