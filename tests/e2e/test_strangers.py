"""Whatever connects to a job without belonging to it is dropped, and the job goes on."""

import contextlib
import random
import select
import socket
import stat
import struct
import threading
from pathlib import Path

import pytest

from e2e.loopback import TOKEN
from e2e.scripted import go, notes, pids, script
from harness import PATIENCE_S

WAITING = script("ready()")
GREETING = b"accel/06" + bytes(32)


def is_dropped(connection, data):
    """Returns what the launcher sent before it hung up."""
    received = b""
    with connection, contextlib.suppress(ConnectionError):
        connection.settimeout(PATIENCE_S)
        connection.sendall(data)
        while chunk := connection.recv(65536):
            received += chunk
    return received


class Recorder(threading.Thread):
    """A forwarded port, which keeps what the node that dials it sends."""

    def __init__(self, meeting):
        super().__init__(daemon=True)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.upstream = meeting.connect()
        self.sent = b""
        self.start()

    def run(self):
        with self.listener, self.listener.accept()[0] as node, self.upstream:
            while True:
                source = select.select([node, self.upstream], [], [])[0][0]
                try:
                    data = source.recv(65536)
                    (self.upstream if source is node else node).sendall(data)
                except ConnectionError:
                    return
                if not data:
                    return
                self.sent += data if source is node else b""


@pytest.fixture
def running(meeting):
    """A job that must end well whatever the test does."""
    jobs = [meeting.host(2, *WAITING), meeting.node(2, *WAITING)]
    pids(jobs[0], "ready", 2)
    yield meeting
    for job in jobs:
        assert go(job).finish().err == "accel-launch: starting 2 workers on 2 machines\n"


def test_garbage_and_oversized_frames_are_dropped(running):
    noise = random.Random(1).randbytes(100000)
    oversized = GREETING + struct.pack("<I", 2**31)
    for data in (b"GET / HTTP/1.1\r\n\r\n", noise, GREETING + noise, oversized):
        assert len(is_dropped(running.connect(), data)) <= len(GREETING) + 4


def test_an_idle_connection_is_dropped(running):
    assert len(is_dropped(running.connect(), b"")) == len(GREETING)


def test_a_node_with_a_wrong_token_is_told_so(running):
    job = running.node(2, *WAITING, token=TOKEN.upper()).finish(2)
    assert "the launcher there has another token" in job.err


def test_another_jobs_node_is_told_so(running):
    assert "another job is there" in running.node(2, "true").finish(2).err


def test_idle_connections_cannot_keep_a_node_out(meeting):
    first = meeting.host(2, "true")
    with contextlib.ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(meeting.connect())
        meeting.node(2, "true").finish()
    first.finish()


def test_a_recorded_join_cannot_be_played_again(meeting):
    first = meeting.host("2:3", *WAITING, cluster__peer_timeout=2)
    recorder = Recorder(meeting)
    second = meeting.node("2:3", *WAITING, rank=1, port=recorder.port, cluster__peer_timeout=2)
    pids(first, "ready", 2)
    assert TOKEN.encode() not in recorder.sent
    assert len(is_dropped(meeting.connect(), recorder.sent)) <= len(GREETING) + 4
    for job in (first, second):
        assert "has joined" not in go(job).finish().err


def test_a_message_that_is_repeated_on_its_connection_ends_that_node(meeting):
    first = meeting.host(2, *WAITING)
    recorder = Recorder(meeting)
    meeting.node(2, *WAITING, rank=1, port=recorder.port)
    pids(first, "ready", 2)
    recorder.upstream.sendall(recorder.sent[len(GREETING) :])
    assert "was lost: a message from it did not verify" in first.finish(1).err


def test_the_token_reaches_no_worker_and_no_file(meeting, tmp_path):
    body = "note(f'seen.{RANK}', os.environ); ready()"
    jobs = [meeting.node(2, "--run-dir", "run", *script(body)) for _ in range(2)]
    texts = notes(jobs[0], "seen", 2)
    for job in jobs:
        texts += [Path(f"/proc/{job.pid}/cmdline").read_text()]
    texts += [go(job).finish().err for job in jobs]
    texts += [path.read_text() for path in tmp_path.glob("run/**/*") if path.is_file()]
    assert TOKEN not in "".join(texts)


def test_a_private_token_file_is_made_on_first_use_and_must_stay_private(meeting, tmp_path):
    for job in [meeting.node(3, "true", token="") for _ in range(3)]:
        job.finish()
    (path,) = (tmp_path / "xdg/accel").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o644)
    assert "must be yours alone" in meeting.node(2, "true", token="").finish(2).err


def test_machines_that_each_made_a_token_all_fail_saying_how_to_give_one(meeting, tmp_path):
    def node(start, home):
        return start(2, "true", token="", env={"XDG_CONFIG_HOME": str(tmp_path / home)})

    for job in [node(meeting.host, "a"), node(meeting.node, "b")]:
        assert "set ACCEL_TOKEN on every node to the same secret" in job.finish(2).err


def test_a_node_0_that_had_a_token_file_outlasts_a_stray_launcher(meeting, tmp_path):
    (tmp_path / "xdg/accel").mkdir(parents=True)
    (tmp_path / "xdg/accel/token").touch(0o600)
    (tmp_path / "xdg/accel/token").write_text(TOKEN)
    first = meeting.host(2, "true", token="")
    meeting.node(2, "true", token=TOKEN.upper()).finish(2)
    first.says("(?s)waiting for.*waiting for")  # the second comes after 8 s
    meeting.node(2, "true").finish()
    assert "turned away" in first.finish().err
