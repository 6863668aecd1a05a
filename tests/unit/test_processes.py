"""Freezing and signalling a job's processes, with real ones."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from changeover.ray.in_cluster import processes

# The thread that calls posix_spawn cannot stop until its child has opened the pipe.
SLOW_TO_STOP = """
import os, sys, threading, time

def spawn():
    os.posix_spawnp("true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, sys.argv[1], os.O_RDONLY, 0)])

threading.Thread(target=spawn).start() if sys.argv[2] == "another thread" else spawn()
time.sleep(600)
"""


@pytest.fixture(params=["its main thread", "another thread"])
def slow_to_stop(request, tmp_path):
    """A process, and the event that lets it stop."""
    os.mkfifo(pipe := tmp_path / "pipe")
    released = threading.Event()

    def open_pipe():
        released.wait()
        pipe.open("w").close()

    with subprocess.Popen([sys.executable, "-c", SLOW_TO_STOP, pipe, request.param]) as popen:
        process = psutil.Process(popen.pid)
        while not process.children():
            assert popen.poll() is None
            time.sleep(0.01)
        (opener := threading.Thread(target=open_pipe)).start()
        yield process, released
        released.set()
        opener.join()
        popen.kill()


def states(process):
    return {psutil.Process(thread.id).status() for thread in process.threads()}


def test_freeze_returns_only_once_every_thread_has_stopped(slow_to_stop, monkeypatch):
    monkeypatch.setattr(processes, "TIME_TO_FREEZE", 60)
    process, released = slow_to_stop
    threading.Timer(0.3, released.set).start()

    processes.freeze([process])

    assert states(process) == {psutil.STATUS_STOPPED}


def test_freeze_gives_up_on_a_process_that_cannot_stop(slow_to_stop, monkeypatch):
    monkeypatch.setattr(processes, "TIME_TO_FREEZE", 0.1)
    process, _ = slow_to_stop

    processes.freeze([process])

    assert states(process) != {psutil.STATUS_STOPPED}


HANDLES_IT = """
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
for _ in range(20):
    threading.Thread(target=time.sleep, args=[600]).start()
"""
WAITS_IN_ANOTHER_THREAD = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
threading.Thread(target=lambda: signal.sigwait([signal.SIGTERM]) and os._exit(0)).start()
"""


@pytest.mark.parametrize("setup", [HANDLES_IT, WAITS_IN_ANOTHER_THREAD], ids=["a handler", "sigwait"])
def test_a_frozen_process_answers_its_signal_though_its_main_thread_sleeps(setup):
    script = f"import os, signal, threading, time\n{setup}\nprint(flush=True)\ntime.sleep(600)"
    for _ in range(15):  # which thread wakes first is chance
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as popen:
            popen.stdout.readline()
            trainers = [psutil.Process(popen.pid)]
            while states(trainers[0]) != {psutil.STATUS_SLEEPING}:  # Python can miss any signal on its way into sleep
                time.sleep(0.01)
            processes.freeze(trainers)

            processes.send_to_main_threads(signal.SIGTERM, trainers)
            processes.send(signal.SIGCONT, trainers)

            try:
                assert popen.wait(timeout=20) == 0
            finally:
                popen.kill()
