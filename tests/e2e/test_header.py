"""accel.h adds no warning to a C++ program, and takes none of the program's own away."""

import os
import re
import shutil
import subprocess

import pytest

from harness import ROOT

# `make test` installs only g++. CI installs clang++ too, so there its absence is a failure.
COMPILERS = ["g++", "clang++"] if os.environ.get("CI") or shutil.which("clang++") else ["g++"]

USES_EVERY_MACRO = """
#include <accel.h>
#include <assert.h>
#include <type_traits>

static_assert(std::is_trivial<accel_options>::value, "memset and unions must go on working");
static_assert(std::is_trivial<accel_tensor_spec>::value, "likewise");
static_assert(std::is_trivial<accel_bytes_spec>::value, "likewise");

accel_options outside_a_function = ACCEL_OPTIONS(.samples = ACCEL_STREAM);

template <typename T> void keep(accel_run *run, T *value) {
    accel_state(run, &ACCEL_TENSOR(.name = "kept", .data = value, .flags = ACCEL_SCALAR));
}

void declare(float *weights, uint64_t rows) {
    accel_run *run;
    accel_open(&ACCEL_OPTIONS(.samples = 100, .flags = ACCEL_ALLOWS_RECOVERY), &run);
    assert(accel_reopen(run, &ACCEL_OPTIONS()) == ACCEL_OK);
    accel_parameter(run, &ACCEL_TENSOR(.name = "w", .data = weights, .shape = {rows, 3}));
    accel_state_bytes(run, &ACCEL_BYTES(.name = "bytes", .scope = ACCEL_PER_WORKER));
    keep(run, weights);
}
"""

HAS_FAULTS_OF_ITS_OWN = """
#include <accel.h>
struct pair { int first, second; };
uint64_t count(pair);
pair before = {1}; // warns
void reopen(accel_run *run, int left, unsigned right) {
    accel_reopen(run, &ACCEL_OPTIONS(.samples = count(pair{1}))); // warns
    accel_reopen(run, &ACCEL_OPTIONS(.samples = left < right)); // warns
}
pair after = {1}; // warns
"""


def diagnostics(compiler, source, *flags):
    command = [compiler, "-xc++", "-fsyntax-only", "-Wall", "-Wextra", *flags, "-"]
    command.append(f"-I{ROOT}/runtime/include")
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("standard", ["c++11", "c++17", "c++20"])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_header_and_its_macros_give_no_warning(compiler, standard):
    strict = [f"-std={standard}", "-Werror"]
    assert diagnostics(compiler, "#include <accel.h>\n", *strict, "-Wpedantic") == ""
    assert diagnostics(compiler, USES_EVERY_MACRO, *strict) == ""


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_program_keeps_its_own_warnings(compiler):
    lines = enumerate(HAS_FAULTS_OF_ITS_OWN.splitlines(), 1)
    expected = [number for number, line in lines if line.endswith("// warns")]
    text = diagnostics(compiler, HAS_FAULTS_OF_ITS_OWN)
    assert sorted(map(int, re.findall(r":(\d+):\d+: warning", text))) == expected, text
