"""Ctrl-C, SIGTERM, a process that dies, and `sys.exit()` in the user's code."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from counting_cases import Net
from helpers import SUPPORT, python, write_coco

import d2flops

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they use /proc and POSIX signals")


@pytest.mark.slow
def test_a_thousand_interrupts_leave_torch_and_the_model_as_they_were():
    done = python(SUPPORT / "interrupted_runs.py", 1000)
    assert done.stdout == "1000\n", done.stderr


def _swallow():
    try:
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        pass


def _convert():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise RuntimeError("as C++ does") from None


class _Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("lose", [_swallow, _convert, _Finalized])
def test_a_ctrl_c_is_never_lost(lose):
    runs = []

    def forward(m, x):
        runs.append(bool(lose()))
        return x + 1

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        d2flops.analyze_dataset(Net(forward), [torch.ones(1)] * 3)
    assert len(runs) <= 1
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("command", ["analyze", "unused"])
@pytest.mark.parametrize(
    "source",
    [
        "sys.exit()",
        "def net(): sys.exit(1)",
        "class net(torch.nn.Identity):\n    def forward(self, x): sys.exit(0)",
    ],
    ids=["on import", "while building", "in forward"],
)
def test_the_users_exit_is_no_verdict(cli, tmp_path, command, source):
    (tmp_path / "exits.py").write_text(f"import sys, torch\n{source}\n")
    done = cli(command, f"{tmp_path / 'exits.py'}:net", "--shape=8x8")
    assert done.is_refusal("sys.exit(", "exits.py:")


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Running:
    """The command, once each of its two counting processes has finished a sample."""

    def __init__(self, folder, flag, hangs_from=1000):
        self._log = folder / "processes.txt"
        self._log.touch()
        coco = write_coco(folder, [(height, 5) for height in range(1, 200)], with_files=False)
        words = ["analyze", f"{SUPPORT / 'user_models.py'}:signing", f"--data={coco}", flag]
        words += [f"--set=log={self._log}", "--set=seconds=0.2", f"--set=hangs_from={hangs_from}"]
        self.command = subprocess.Popen(
            [sys.executable, "-m", "d2flops", *words],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        wait_until(lambda: len(self.processes()) == 2)

    def runs(self):
        return list(map(int, self._log.read_text().split()))

    def processes(self):
        runs = self.runs()
        return sorted({run for run in runs if runs.count(run) > 2} - {self.command.pid})

    def end(self):
        out, err = self.command.communicate(timeout=15)
        wait_until(lambda: not any(map(is_running, self.processes())))
        assert "Traceback" not in err
        return self.command.returncode, out, err


@pytest.fixture(params=["--workers=2", "--num-gpus=2"])
def running(request, tmp_path):
    return Running(tmp_path, request.param)


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["from a terminal", "to the parent"])
@pytest.mark.slow
def test_ctrl_c_gives_the_partial_report(running, send):
    send(running.command.pid, signal.SIGINT)
    status, out, _ = running.end()
    assert status == 130 and "PARTIAL" in out


@pytest.mark.slow
def test_sigterm_ends_every_process(running):
    running.command.terminate()
    assert running.end()[:2] == (-signal.SIGTERM, "")


@pytest.mark.slow
def test_a_killed_process_is_reported_at_once(running):
    os.kill(running.processes()[1], signal.SIGKILL)
    status, out, err = running.end()
    assert (status, out) == (2, "") and "has died" in err and "memory" in err


def test_ctrl_c_does_not_wait_for_a_worker_that_hangs(tmp_path):
    running = Running(tmp_path, "--workers=2", hangs_from=20)
    wait_until(lambda: len(running.runs()) == 21)  # both have begun an image that hangs
    running.command.send_signal(signal.SIGINT)
    status, out, _ = running.end()
    assert status == 130 and "PARTIAL" in out
