"""Tells a job's trainers from the processes around them, by what /proc shows.

A trainer does the training, and gets the signal. A wrapper is a process above one: a shell, `uv run` or a launcher.
Everything else is a helper, such as a DataLoader's worker or `tee`, and is left alone.
"""

from __future__ import annotations

import ctypes
import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil
from psutil import Process

SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")
LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(-launch|\.commands\.\w+)?|deepspeed(\.launcher\.\w+)?"
    r"|horovodrun|conda|poetry|pdm|hatch|pipenv"
)
PYTHON_HELPER = re.compile(r"tensorboard(\.main)?|wandb|mlflow|nvitop|gpustat|py-spy")
PYTHON_CHILD_HELPER = re.compile(r"multiprocessing\.(resource_tracker|forkserver)|compile_worker|wandb.*service")
OTHER_HELPERS = ("tee", "cat", "tail", "grep", "sed", "awk", "mawk", "gawk", "ts", "sleep", "nvidia-smi")
FRAMEWORK = re.compile(r"libtorch|jaxlib|tensorflow")
CHECKPOINT_FILE = re.compile(
    r"\.(pt|pth|ckpt|safetensors|distcp|pkl|npz|keras|msgpack)(\.\w+)?$"
    r"|/checkpoint[-_]\d+/|(ckpt|checkpoint|model)[^/.]*(\.(bin|h5|tmp))?$"
)
TIME_TO_FREEZE = 2.0
"""A process that waits for a hung disk, or that we may not signal, is waited for no longer than this."""
_STANDS_STILL = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
_FORKED_WITHOUT_EXEC, _EXITING = 0x40, 0x4


def _stat(process: Process, field: int) -> int:
    """A field of /proc/PID/stat, numbered as in proc(5)."""
    return int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[field - 3])


def _in_mask(status: Path, mask: str, number: int) -> bool:
    bits = next(line.split()[1] for line in status.read_text().splitlines() if line.startswith(mask))
    return bool(int(bits, 16) >> (number - 1) & 1)


def catches(process: Process, number: int) -> bool:
    return _in_mask(Path(f"/proc/{process.pid}/status"), "SigCgt", number)


def blocks(process: Process, number: int) -> bool:
    """True if no thread would take the signal."""
    return all(_in_mask(status, "SigBlk", number) for status in Path(f"/proc/{process.pid}/task").glob("*/status"))


def _is_python(process: Process) -> bool:
    return os.path.basename(process.exe()).startswith("python")


def program(process: Process) -> str:
    """What a person would say that it runs: "torchrun", and not the interpreter."""
    first, *rest = process.cmdline() or [process.name()]
    script = next((word for word in rest if not word.startswith("-")), "")
    return os.path.basename(script if _is_python(process) and "-c" not in rest[:2] else first)


def _is_launcher(process: Process) -> bool:
    return bool(LAUNCHER.fullmatch(program(process)))


def _could_train(process: Process) -> bool:
    if not _is_python(process) or process.name() == "pt_data_worker" or _stat(process, 9) & _FORKED_WITHOUT_EXEC:
        return False
    if PYTHON_HELPER.fullmatch(program(process)) or PYTHON_CHILD_HELPER.search(" ".join(process.cmdline()[:4])):
        return False
    return not where(_is_launcher, [process, *_descendants(process)])


def _uses_a_framework(process: Process) -> bool:
    return bool(FRAMEWORK.search(Path(f"/proc/{process.pid}/maps").read_text()))


def where(test: Callable[[Process], object], processes: Iterable[Process]) -> list[Process]:
    """The processes that pass a test. One that ends meanwhile does not."""
    passed = []
    for process in processes:
        with suppress(psutil.Error, OSError):
            if test(process):
                passed.append(process)
    return passed


def job_processes(session: int) -> list[Process]:
    """Ray starts each job in a session of its own. That still tells its processes when their parent has died."""
    members = where(lambda process: os.getsid(process.pid) == session, psutil.process_iter())
    tree = {process: None for member in members for process in (member, *_descendants(member))}
    return where(lambda process: not has_ended(process), tree)


def _descendants(process: Process) -> list[Process]:
    with suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def find_trainers(tree: list[Process], number: int) -> list[Process]:
    """Of a job's processes, those that should get this signal."""
    found = where(_could_train, tree)
    found = where(_uses_a_framework, found) or found
    # A program in another language, or a script that does its own work.
    found = found or where(lambda p: not p.children() and program(p) not in (*SHELLS, *OTHER_HELPERS), tree)
    found = found or where(lambda process: program(process) in SHELLS, tree)[-1:] or tree[:1]
    # Often only rank 0 has a handler. The signal would kill the other ranks while it saves.
    found = where(lambda process: catches(process, number), found) or found
    return where(lambda process: not set(process.parents()) & set(found), found)


def find_wrappers(tree: list[Process], trainers: list[Process]) -> list[Process]:
    """The processes above the trainers."""
    return [process for process in tree if set(_descendants(process)) & set(trainers)]


def serves_a_port(process: Process) -> bool:
    connections = getattr(process, "net_connections", None) or process.connections  # renamed in psutil 6
    return any(connection.status == psutil.CONN_LISTEN for connection in connections("tcp"))


def open_files(process: Process) -> dict[str, str]:
    """Each open descriptor's path. Unlike psutil's, this never touches the file, whose disk may be slow."""
    paths = {}
    for descriptor in os.listdir(f"/proc/{process.pid}/fd"):
        with suppress(OSError):
            paths[descriptor] = os.readlink(f"/proc/{process.pid}/fd/{descriptor}")
    return paths


def writes_a_checkpoint(process: Process) -> bool:
    """Whether it has a file open for writing that is named as checkpoints are."""
    for descriptor, path in open_files(process).items():
        if int(descriptor) > 2 and CHECKPOINT_FILE.search(path):
            flags = int(Path(f"/proc/{process.pid}/fdinfo/{descriptor}").read_text().split()[3], 8)
            if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
                return True
    return False


def has_ended(process: Process) -> bool:
    return not where(lambda p: p.is_running() and p.status() != psutil.STATUS_ZOMBIE, [process])


def is_exiting(process: Process) -> bool:
    return bool(_stat(process, 9) & _EXITING)


def exit_status(zombie: Process) -> int | None:
    """As subprocess gives it: minus the signal, if one killed it. None if its parent has collected it already."""
    try:
        return os.waitstatus_to_exitcode(_stat(zombie, 52))
    except OSError:
        return None


def send(number: signal.Signals, processes: Iterable[Process]) -> None:
    where(lambda process: process.send_signal(number), processes)


def send_to_main_threads(number: signal.Signals, processes: Iterable[Process]) -> None:
    """For frozen processes, whose signal would otherwise go to whichever thread wakes first.

    Python runs a handler only in the main thread, which sleeps on through a signal that another thread takes.
    """
    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)  # glibc has it from 2.30

    def send_to_one(process: Process) -> None:
        if tgkill and not _in_mask(Path(f"/proc/{process.pid}/status"), "SigBlk", number):
            tgkill(process.pid, process.pid, number)
        else:
            process.send_signal(number)

    where(send_to_one, where(Process.is_running, processes))


def freeze(processes: list[Process]) -> None:
    """Sends SIGSTOP, and waits for it to take effect.

    A thread stops only as it leaves the kernel. Until then it can still open a file, or collect a child's exit status.
    """
    send(signal.SIGSTOP, processes)
    deadline = time.monotonic() + TIME_TO_FREEZE
    while where(_has_a_running_thread, processes) and time.monotonic() < deadline:
        time.sleep(0.001)


def _has_a_running_thread(process: Process) -> bool:
    for thread in process.threads():
        with suppress(psutil.NoSuchProcess):
            if Process(thread.id).status() not in _STANDS_STILL:
                return True
    return False
