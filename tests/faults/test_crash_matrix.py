"""A crash around every write. The writes are found by running each path once, so a new step is covered unasked."""

import asyncio
import random
import re
from collections import Counter

import pytest

from tests.faults.paths import PATHS, walk
from tests.harness import environment
from tests.worker import Fault

pytestmark = [pytest.mark.local_only, pytest.mark.timeout(7200)]

ACTIONS = ("kill before", "kill after", "lose the reply")
SAMPLE = 1
ROUTINE = ("suspend rayjob", "resume trainjob under kueue", "rollout", "guard rayjob", "evacuate", "timer", "recover")
"""Scenarios walk the other paths too, so `make test` leaves those out."""


async def run(servers, path, *faults):
    async with environment(servers) as env:
        skipped = 0

        async def revive():
            while True:
                await asyncio.sleep(0.1)
                if not env.worker.is_alive():
                    env.start_worker(skew=120 if faults[0].action == "kill before" else -120)

        async def arm():
            nonlocal skipped
            skipped = len(env.writes())
            env.arm(*faults)

        reviving = asyncio.create_task(revive())
        try:
            async with asyncio.timeout(600):  # beside other paths, a rollout in steps can take four minutes
                state = await walk(env, path, arm)
        except TimeoutError:
            raise AssertionError(f"it never ended: {(await env.cli('doctor')).out}") from None
        finally:
            reviving.cancel()
        writes = env.writes()[skipped:]
        assert all(re.search(f"/(namespaces|nodes)/{env.ns}", write["path"]) for write in writes)
        return state, writes


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.sampled(*ROUTINE)
async def test_a_crash_around_any_write_ends_as_a_clean_run_does(servers, path, record_property):
    clean, writes = await run(servers, path)
    counts = Counter(write["write"] for write in writes)
    cases = [
        Fault(re.escape(name), action, nth) for name, n in counts.items() for nth in range(n) for action in ACTIONS
    ]
    chosen = cases if servers.options.all_faults else random.Random(path).sample(cases, SAMPLE)
    room, struck = asyncio.Semaphore(8), []

    async def differs(fault):
        async with room:
            state, seen = await run(servers, path, fault)
        # A write that only follows a conflict, or the operator's lateness, does not happen in every run.
        struck.append(any(write["fault"] for write in seen))
        if state["unwatched"] and fault.action.startswith("kill"):
            # A pod's exit status goes with it, so a worker that comes too late must say that it does not know.
            assert state["outcome"] in ("forced", clean["outcome"])
            state |= {"outcome": clean["outcome"], "unwatched": False}
        return {key: (clean[key], value) for key, value in state.items() if value != clean[key]}

    results = await asyncio.gather(*map(differs, chosen), return_exceptions=True)

    print(f"{path}: {len(writes)} writes, {len(chosen)} cases, {sum(struck)} struck")
    record_property("matrix", [len(writes), len(chosen), sum(struck)])
    assert clean["outcome"] == (
        "failed" if "fails" in path or "rejects" in path else "cancelled" if "abort" in path else "done"
    )
    wrong = [f"{fault}: {result!r}" for fault, result in zip(chosen, results, strict=True) if result]
    assert not wrong, "\n".join(wrong)
