"""libaccel through ctypes: accel.h, as far as this package uses it."""

import ctypes as c
import enum
import functools
import os
import shutil
from pathlib import Path

from accel._errors import Error, PeerFailed, SettingsError, UsageError
from accel._native.wording import WORDS

STOPPED, ERROR_USAGE, ERROR_SETTINGS, ERROR_CHECKPOINT, ERROR_PEER = 1, -1, -2, -5, -8
FROZEN, SCALAR, OPTIONAL, ALLOWS_ROUNDS, ALLOWS_SHARDING = 2, 8, 16, 32, 64
ALLOWS_RECOVERY = 128
SUMS_ONLY, WATCH_ONLY, HANDS_OVER, REPEATS_ITSELF = 1 << 32, 1 << 33, 1 << 34, 1 << 35
SAVES_IN_FOREGROUND, DROPS_EXCESS_VALUES = 1 << 36, 1 << 37
EXCHANGED, EXCHANGE_PUT_OFF = 0, 1
STREAM = NOT_IN_MEAN = 2**64 - 1
REQUEST_SAVE, REQUEST_FINISH = 1, 4
MAX_DIMENSIONS = 8
LONGEST_METRIC_NAME = 63
FIRST_PRESENT = -1

u64, pointer = c.c_uint64, c.c_void_p


class Phase(enum.IntEnum):
    DATA = 1
    COMPUTE = 2
    UPDATE = 5
    CHECKPOINT = 6
    EVALUATION = 7


class TensorSpec(c.Structure):
    _fields_ = (
        ("size", c.c_size_t), ("name", c.c_char_p), ("data", pointer),
        ("shape", u64 * MAX_DIMENSIONS),
        ("dimensions", c.c_uint32), ("type", c.c_int), ("device", c.c_int), ("scope", c.c_int),
        ("group", c.c_uint32), ("gradient_type", c.c_int), ("gradient", pointer), ("flags", u64),
    )  # fmt: skip


Adopt = c.CFUNCTYPE(None, pointer, c.POINTER(TensorSpec))
Schedule = c.CFUNCTYPE(c.c_double, pointer, u64, u64)
Save = c.CFUNCTYPE(c.c_bool, pointer, c.POINTER(c.c_char_p), c.POINTER(u64))
Load = c.CFUNCTYPE(c.c_bool, pointer, pointer, u64)


class Options(c.Structure):
    _fields_ = (
        ("size", c.c_size_t), ("samples", u64), ("schedule", Schedule),
        ("schedule_context", pointer),
        ("flags", u64), ("stream", pointer), ("adopt", Adopt), ("adopt_context", pointer),
    )  # fmt: skip


class BytesSpec(c.Structure):
    _fields_ = (
        ("size", c.c_size_t), ("name", c.c_char_p), ("save", Save), ("load", Load),
        ("context", pointer), ("scope", c.c_int), ("reserved", c.c_uint32), ("flags", u64),
    )  # fmt: skip


class StepFacts(c.Structure):
    _fields_ = (
        ("size", c.c_size_t), ("number", u64), ("update", u64), ("epoch", u64),
        ("total_steps", u64),
        ("micro_batches", u64), ("samples", u64), ("learning_rate", c.c_double),
        ("loss_scale", c.c_double), ("loss", c.c_double), ("weight", c.c_double),
        ("gradient_norm", c.c_double), ("skipped", c.c_bool), ("ends_epoch", c.c_bool),
    )  # fmt: skip


class BatchFacts(c.Structure):
    _fields_ = (
        ("size", c.c_size_t), ("indices", c.POINTER(u64)), ("count", u64), ("seed", u64),
        ("step", u64), ("epoch", u64), ("number", u64), ("is_audit", c.c_bool),
    )  # fmt: skip


class Cursor(c.Structure):
    _fields_ = (
        ("step", u64), ("epoch", u64), ("position", u64), ("updates", u64),
        ("samples_applied", u64), ("loss_scale", c.c_double), ("steady_updates", u64),
        ("overflows", u64),
    )  # fmt: skip


class GroupFacts(c.Structure):
    _fields_ = (
        ("number", c.c_uint32), ("dealing", c.c_uint32), ("count", c.c_int32),
        ("index", c.c_int32), ("uses_hooks", c.c_bool),
    )  # fmt: skip


# What each returns, then what it takes.
_FUNCTIONS: dict[str, tuple[type | None, ...]] = {
    "open": (c.c_int, pointer, pointer),
    "reopen": (c.c_int, pointer, pointer),
    "close": (c.c_int, pointer),
    "abandon": (None, pointer),
    "status": (c.c_int, pointer),
    "error": (c.c_char_p,),
    "exit_status": (c.c_int, c.c_int),
    "verify": (c.c_int, c.c_char_p),
    "gpu": (c.c_int,),
    "rank": (c.c_int, pointer),
    "workers": (c.c_int, pointer),
    "steps_done": (u64, pointer),
    "seed": (u64, pointer),
    "default": (c.c_int, pointer, c.c_char_p, c.c_char_p),
    "pin": (c.c_int, pointer, c.c_char_p, c.c_char_p, c.c_char_p),
    "setting": (c.c_char_p, pointer, c.c_char_p),
    "ignore_in_names": (c.c_int, pointer, c.c_char_p),
    "depends_on": (c.c_int, pointer, c.c_char_p, c.c_char_p),
    "fingerprint_data": (c.c_int, pointer, c.c_char_p, u64),
    "parameter": (pointer, pointer, pointer),
    "state": (pointer, pointer, pointer),
    "owns": (c.c_bool, pointer),
    "optimizer_state": (pointer, pointer, pointer),
    "state_bytes": (pointer, pointer, pointer),
    "move": (c.c_int, pointer, pointer),
    "group_factor": (c.c_int, pointer, c.c_uint32, c.c_double),
    "start": (c.c_int, pointer),
    "next_step": (c.POINTER(StepFacts), pointer),
    "next_batch": (c.POINTER(BatchFacts), pointer),
    "peek": (c.POINTER(BatchFacts), pointer, u64),
    "data_ready": (c.c_int, pointer),
    "end_of_stream": (c.c_int, pointer, u64),
    "count_samples": (c.c_int, pointer, u64),
    "add": (c.c_int, pointer, c.c_double, c.c_double),
    "sync": (c.c_bool, pointer),
    "share_update": (c.c_int, pointer),
    "learning_rate": (c.c_double, pointer, c.c_uint32),
    "set_learning_rates": (c.c_int, pointer, pointer, c.c_uint32),
    "hooks_begin": (c.POINTER(StepFacts), pointer),
    "hooks_end": (c.c_int, pointer),
    "log": (c.c_int, pointer, c.c_char_p, c.c_double),
    "log_mean": (c.c_int, pointer, c.c_char_p, c.c_double),
    "log_value": (c.c_int, pointer, c.c_char_p, c.c_double),
    "stop_is_pending": (c.c_bool, pointer),
    "save_as": (c.c_bool, pointer, c.c_char_p),
    "request": (c.c_int, pointer, c.c_int),
    "long_work": (c.c_int, pointer, c.c_double),
    "eval_begin": (c.c_int, pointer, u64, u64, u64),
    "eval_next": (c.POINTER(BatchFacts), pointer),
    "eval_add": (c.c_int, pointer, pointer),
    "eval_end": (c.c_int, pointer, pointer),
    "barrier": (c.c_int, pointer),
    "gather": (c.c_int, pointer, c.c_char_p, u64, pointer, pointer),
    # These are from runtime/api/managed.h.
    "reword": (None, c.c_char_p, c.c_char_p),
    "say": (None, pointer, c.c_char_p),
    "is_chosen": (c.c_bool, pointer, c.c_char_p),
    "skips": (c.c_bool, pointer, u64),
    "parents": (c.c_char_p, pointer, c.c_char_p),
    "has_hooks_due": (c.c_bool, pointer),
    "find_run_dir": (c.c_char_p, pointer),
    "recall": (c.c_bool, pointer),
    "tell": (c.c_int, pointer, pointer),
    "seek": (c.c_int, pointer, pointer),
    "shorten_step": (c.c_int, pointer, u64),
    "keep_ranges": (None, pointer, c.c_char_p),
    "hand_over": (c.c_int64, pointer, u64, u64, pointer, c.c_char_p, c.c_float),
    "describe_gradient": (c.c_bool, pointer, pointer, pointer),
    "lend_mean": (c.c_int, pointer, pointer),
    "first_owner": (c.c_int, pointer),
    "share_means": (c.c_int, pointer, pointer),
    "describe_model": (c.c_int, pointer, c.c_char_p),
    "set_loss": (c.c_int, pointer, u64, c.c_double),
    "follow_rank_0": (None, pointer),
    "compare_replicas": (c.c_int, pointer),
    "suspicion": (c.c_char_p, pointer),
    "suspect": (None, pointer, c.c_char_p),
    "enter": (c.c_int, pointer, c.c_int),
    "watch_step": (None, pointer, c.c_double),
    "watch_collectives": (None, pointer, u64),
    "describe_group": (None, pointer, pointer),
    "forgo_recovery": (c.c_int, pointer, c.c_char_p),
    "gather_present": (c.c_int, pointer, c.c_char_p, u64, pointer, pointer),
    "broadcast_present": (c.c_int, pointer, pointer, u64, c.c_int),
    "prepare_step": (c.c_int, pointer),
    "exchange": (c.c_int, pointer, c.c_bool),
    "deal_again": (c.c_bool, pointer),
}


def launcher() -> Path | None:
    """The one that came in this package's wheel, or else the one in PATH."""
    # The package is in PREFIX/lib/pythonX.Y/site-packages.
    for prefix in Path(__file__).parents[5:6]:
        if (prefix / "libexec/accel/from-wheel").exists():
            return prefix / "bin/accel-launch"
    found = shutil.which("accel-launch")
    return Path(found).resolve() if found else None


def _open() -> c.CDLL:
    beside = launcher()
    attempts = [("libaccel.so.0", os.RTLD_NOLOAD)]  # the launcher's, if it has injected one
    attempts += [(str(beside.parent.parent / "lib/libaccel.so.0"), 0)] if beside else []
    for name, mode in [*attempts, ("libaccel.so.0", 0)]:
        try:
            return c.CDLL(name, mode)
        except OSError as error:
            reason = error
    raise Error(
        f"accel's runtime was not found ({reason}). Run the program with accel-launch, or put "
        "accel-launch in PATH; `make install` in accel's sources installs both. "
        "`pip show accel-launch` says what pip has installed."
    )


@functools.cache
def library() -> c.CDLL:
    found = _open()
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(found, f"accel_{name}", None)
        if function is None:
            raise Error(f"the libaccel that was found has no accel_{name}; install a newer accel")
        function.restype, function.argtypes = result, arguments
    for call, words in WORDS.items():
        found.accel_reword(call, words)
    return found


def check(result: int) -> int:
    if result == ERROR_PEER:
        raise PeerFailed(1)
    if result < 0:
        kind = {ERROR_USAGE: UsageError, ERROR_SETTINGS: SettingsError}.get(result, Error)
        raise kind(library().accel_error().decode(errors="replace"))
    return result
