"""One set of real servers for the whole run, and a namespace, task queue and worker for each test.

With --kubeconfig the scenarios run on that cluster, against its real operators, and not on the local stack.
"""

import asyncio
import json
import os
import shutil
import signal
import tempfile
import threading
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from changeover.embedded import private_network, programs
from changeover.local.samples import Samples
from changeover.local.stack import ControlPlane
from tests.embedded import Embedded
from tests.harness import Servers, environment

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

LONGEST = ("test_docs.py", "test_first_release.py")


def _version(text):
    return tuple(map(int, text.split(".")))


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", help="run on this cluster")
    parser.addoption("--image", default=Samples.image, help="a Ray image that it can run")
    parser.addoption("--other-image", default="rayproject/ray:2.61.0-py311", help="another one")
    parser.addoption("--no-token-auth", action="store_true", help="for KubeRay before 1.5.1, or Ray before 2.52")
    parser.addoption("--kuberay", default="1.7", type=_version, help="the cluster's version of it")
    parser.addoption("--stop-kuberay", metavar="COMMAND", help="ends its operator, and waits until it has gone")
    parser.addoption("--start-kuberay", metavar="COMMAND", help="starts it again, and waits until it runs")
    parser.addoption("--firewall", metavar="PROGRAM", help="given ADDRESS PORT, blocks only that port; ADDRESS: none")
    parser.addoption("--git-host", metavar="ADDRESS", help="this machine's, as its Argo CD and Flux reach it")
    parser.addoption("--restricted", action="store_true", help="run pods under that Pod Security level, as any UID")
    parser.addoption("--cordon", action="store_true", help="let tests drain its first two nodes; do not use -n")
    parser.addoption("--deployed", metavar="NAMESPACE", help="use the chart's workers, at TEMPORAL_ADDRESS")
    parser.addoption("--all-faults", action="store_true", help="crash around every write, not a sample")
    parser.addoption("--record-histories", action="store_true", help="add this release's to tests/histories")


def pytest_configure(config):
    config.has_private_network = not asyncio.run(private_network.why_unavailable())
    if not config.has_private_network:  # the tests' embedded servers reach only the throwaway cluster
        os.environ["CHANGEOVER_SOLE_USER"] = "1"
    if hasattr(config, "workerinput"):
        return
    folder, loop, exits = Path(tempfile.mkdtemp(prefix="changeover-")), asyncio.new_event_loop(), AsyncExitStack()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def start():
        if not (kubeconfig := config.option.kubeconfig):
            await exits.enter_async_context((plane := ControlPlane(folder)).running())
            kubeconfig = plane.kubeconfig
        temporal = await programs.find("temporal")
        if config.option.deployed:
            return [str(kubeconfig), os.environ["TEMPORAL_ADDRESS"], temporal]
        server = await exits.enter_async_context(programs.temporal_server(temporal, folder))
        return [str(kubeconfig), server.address, temporal]

    def stop():
        asyncio.run_coroutine_threadsafe(exits.aclose(), loop).result()
        shutil.rmtree(folder)

    config.add_cleanup(stop)
    os.environ["CHANGEOVER_TEST_SERVERS"] = json.dumps(asyncio.run_coroutine_threadsafe(start(), loop).result())


def pytest_collection_modifyitems(config, items):
    """Some tests can only mean something on one kind of cluster. They are left out of the other's runs."""
    real = bool(config.option.kubeconfig)
    left_out = {"local_only"} if real else {"real_only"}
    left_out |= {"stops_operator"} if real and not config.option.stop_kuberay else set()
    left_out |= {"two_nodes"} if real and not config.option.cordon else set()
    left_out |= {"firewall"} if real and not config.option.firewall else set()
    left_out |= set() if real and config.option.git_host else {"gitops"}
    left_out |= {"own_worker"} if config.option.deployed else set()
    left_out |= set() if config.option.record_histories else {"recording"}
    left_out |= set() if config.option.all_faults else {"exhaustive"}
    left_out |= set() if config.has_private_network else {"private_network"}

    def applies(mark, item):
        if mark.name == "sampled":
            return config.option.all_faults or item.callspec.id in mark.args
        return mark.args[0] <= config.option.kuberay if mark.name == "kuberay" else mark.name not in left_out

    dropped = [item for item in items if not all(applies(mark, item) for mark in item.iter_markers())]
    config.hook.pytest_deselected(items=dropped)
    kept = [item for item in items if item not in dropped]
    items[:] = sorted(kept, key=lambda item: item.path.name not in LONGEST)  # so that none runs alone at the end


@pytest.fixture(scope="session")
def servers(pytestconfig):
    return Servers(*json.loads(os.environ["CHANGEOVER_TEST_SERVERS"]), pytestconfig.option)


@pytest.fixture
async def env(servers):
    async with environment(servers) as made:
        yield made


@pytest.fixture
async def embedded(env):
    env.kill_worker()
    made = Embedded(env)
    yield made
    for server in made.servers:
        with suppress(ProcessLookupError):
            os.kill(server["pid"], signal.SIGKILL)
