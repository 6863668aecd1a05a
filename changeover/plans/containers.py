"""What the kubelet's signal will do to a TrainJob's or JobSet's pod, read from its spec."""

import re
import shlex
from pathlib import PurePosixPath

from changeover.kinds import pods
from changeover.objects import Obj, dig
from changeover.words import span

_TORCHRUN = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)\b|\btune run\b")
_ACCELERATE = re.compile(r"\baccelerate[ -]launch\b")
_SHUTDOWN_FLAG = re.compile(r"--shutdown[-_]timeout[= ]+(\d+)")
_SHUTDOWN_VARIABLES = ("PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
_TORCHRUN_DEFAULT = 30
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")


def trainer(pod: Obj) -> Obj:
    """The container that trains: Kubeflow Trainer's, or one with accelerators, or the first."""
    listed: list[Obj] = pod["spec"]["containers"]
    return min(listed, key=lambda c: (c["name"] != "node", not pods.gpus({"containers": [c]})))


def _words(container: Obj) -> list[str]:
    return [*container.get("command", []), *container.get("args", [])]


def launcher(pod: Obj) -> str | None:
    command = " ".join(_words(trainer(pod)))
    return "torchrun" if _TORCHRUN.search(command) else "accelerate" if _ACCELERATE.search(command) else None


def signal(pod: Obj) -> str:
    return str(dig(trainer(pod), "lifecycle", "stopSignal", default="SIGTERM"))


def _launcher_seconds(pod: Obj) -> int | None:
    """How long torchrun, which accelerate uses too, waits for its ranks before it kills them."""
    if not launcher(pod):
        return None
    env = {e["name"]: e.get("value", "") for e in trainer(pod).get("env", [])}
    given = [*_SHUTDOWN_FLAG.findall(" ".join(_words(trainer(pod)))), *map(env.get, _SHUTDOWN_VARIABLES)]
    return next((int(value) for value in given if value and value.isdigit()), _TORCHRUN_DEFAULT)


def _after_pre_stop(pod: Obj) -> int:
    """What a preStop hook's sleep leaves of the grace period."""
    hook = dig(trainer(pod), "lifecycle", "preStop", default={})
    slept = re.search(r"\bsleep (\d+)", " ".join(dig(hook, "exec", "command", default=[])))
    return max(0, pods.grace(pod) - int(slept[1] if slept else dig(hook, "sleep", "seconds", default=0)))


def seconds_to_save(pod: Obj) -> int:
    by_launcher = _launcher_seconds(pod)
    return _after_pre_stop(pod) if by_launcher is None else min(by_launcher, _after_pre_stop(pod))


def _shell_problem(container: Obj) -> str | None:
    """A shell that is a container's first process ignores SIGTERM, and does not pass it on."""
    program, *arguments = _words(container) or [""]
    shell = PurePosixPath(program).name if "command" in container else ""
    flag = next((i for i, word in enumerate(arguments[:-1]) if re.fullmatch(r"-\w*c\w*", word)), None)
    if shell.endswith(".sh") or (shell in _SHELLS and flag is None):
        return "its command is a shell script, so the trainer gets no signal unless the script starts it with `exec`"
    if shell not in _SHELLS or flag is None or re.search(r"\btrap\b", script := arguments[flag + 1]):
        return None
    last = re.split(r"\n|;|&&|\|\|", script.replace("\\\n", " ").strip().rstrip(";"))[-1].strip()
    alone = not re.search(r"\||&\s*$", last)
    # Only bash replaces itself with its last command unasked.
    trains = re.search(r"\bpython|\buv run\b", last) or _TORCHRUN.search(last) or _ACCELERATE.search(last)
    if alone and (last.startswith("exec ") or (shell == "bash" and trains and ">" not in last)):
        return None
    return (
        f"its command runs under `{shlex.join([shell, arguments[flag]])}`, which passes no signal on, so the trainer "
        "will be killed unwarned; make the trainer the last command, and put `exec` before it"
    )


def describe(pod: Obj) -> str:
    under = f" under {name}" if (name := launcher(pod)) else ""
    time = "no signal will reach it" if "passes no signal" in (_shell_problem(trainer(pod)) or "") else None
    gets = time or f"gets the kubelet's {signal(pod)}, and has {span(seconds_to_save(pod))} to save"
    return f"container {trainer(pod)['name']}{under}: {gets}"


def warnings(running: list[Obj], asked_signal: str | None) -> list[str]:
    """What would cut a save short, each with the setting that mends it."""
    found: list[str] = []
    for pod in running:
        left, by_launcher = _after_pre_stop(pod), _launcher_seconds(pod)
        found += filter(None, [_shell_problem(trainer(pod))])
        if by_launcher is not None and by_launcher < left:
            found.append(
                f"torchrun kills its ranks {span(by_launcher)} after the signal, though the pod has {span(left)}; "
                f"set {_SHUTDOWN_VARIABLES[1]}={left} in its environment, or pass --shutdown-timeout"
            )
        if left < pods.grace(pod):
            found.append(f"its preStop hook leaves {span(left)} to save; raise terminationGracePeriodSeconds")
        if asked_signal not in (None, signal(pod)):
            found.append(
                f"--checkpoint-signal is for Ray jobs: its pods get the kubelet's {signal(pod)}, not {asked_signal}; "
                "handle that too, or set STOPSIGNAL in the image"
            )
    return list(dict.fromkeys(found))
