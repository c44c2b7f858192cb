"""launch.log_limit_mib."""

import re

import pytest

from e2e.scripted import go, notes, script
from harness import settings

MIB = 1 << 20
LIMITED = ["--log-dir", "logs", "--redirects", 3, *settings(launch__log_limit_mib=1)]
LINES = "def lines(count): return b''.join(b'%099d\\n' % i for i in range(count))\n"


def lines(count):
    return b"".join(b"%099d\n" % i for i in range(count))


def kept(folder, rank=0, stream="out"):
    return b"".join(path.read_bytes() for path in sorted(folder.glob(f"rank-{rank}.*{stream}")))


def dropped(folder, rank=0):
    note = folder / f"rank-{rank}.dropped"
    return int(re.match(r"\d+", note.read_text())[0]) if note.exists() else 0


@pytest.mark.threads
def test_each_rank_keeps_its_newest_whole_lines_and_counts_the_rest(launch, tmp_path):
    body = LINES + "write(b'early\\n', 2); write(lines(100 if RANK == 1 else 30000))"
    launch("-n", 3, *LIMITED, *script(body)).finish()
    folder = tmp_path / "logs/attempt-0"
    for rank in (0, 2):
        assert kept(folder, rank) == lines(30000)[dropped(folder, rank) :]
        assert 0.8 * MIB < len(kept(folder, rank)) <= MIB - len("early\n")
        assert kept(folder, rank, "err") == b"early\n"
    assert {path.stat().st_size % 100 for path in folder.glob("*.out")} == {0}
    assert (kept(folder, 1), dropped(folder, 1)) == (lines(100), 0)


def test_output_with_no_line_ends_is_limited_over_both_streams(launch, tmp_path):
    body = "for _ in range(30): write(b'o' * 50000); write(b'e' * 50000, 2)"
    launch("-n", 2, *LIMITED, *script(body)).finish()
    folder = tmp_path / "logs/attempt-0"
    size = len(kept(folder) + kept(folder, stream="err"))
    assert 0.8 * MIB < size <= MIB
    assert size + dropped(folder) == 3_000_000


def test_the_limit_spans_attempts_and_jobs(launch, tmp_path):
    body = LINES + "write(lines(4000)); sys.exit(3)"
    for _ in range(2):
        launch(*LIMITED, "--max-restarts", 1, *script(body)).finish(3)
    folders = [tmp_path / f"logs/attempt-{number}" for number in range(4)]
    assert [dropped(folder) for folder in folders] == [400_000, 262_200, 0, 0]
    for folder in folders:
        assert kept(folder) == lines(4000)[dropped(folder) :]


def test_a_new_limit_keeps_the_end_of_a_large_log_and_all_that_is_not_the_rank_s(launch, tmp_path):
    old = tmp_path / "logs/attempt-0"
    old.mkdir(parents=True)
    others = ["rank-1.out", "rank-01.out", "rank-0.out.mine", "rank-0.1.err", "rank-0.error.json"]
    for name in ["rank-0.out", *others]:
        (old / name).write_bytes(lines(11000))
    launch(*LIMITED, "true").finish()
    assert kept(old) == lines(11000)[dropped(old) :] == lines(11000)[-196_600:]
    assert {(old / name).stat().st_size for name in others} == {1_100_000}


def test_the_limit_holds_after_the_folder_is_moved(launch, tmp_path):
    job = launch(*LIMITED, *script(LINES + "write(lines(5000)); ready(); write(lines(20000))"))
    notes(job, "ready", 1)
    (tmp_path / "logs").rename(tmp_path / "moved")
    assert go(job).finish().err == ""
    folder = tmp_path / "moved/attempt-0"
    assert kept(folder) == (lines(5000) + lines(20000))[dropped(folder) :]
    assert len(kept(folder)) <= MIB
    assert not (tmp_path / "logs").exists()
