"""Finds a job's actors, and runs our code inside them."""

import logging
import sys
from typing import Any

import ray
from ray.core.generated import core_worker_pb2, gcs_pb2
from ray.dashboard.modules.job.common import JOB_ACTOR_NAME_TEMPLATE, SUPERVISOR_ACTOR_RAY_NAMESPACE

Facts = dict[str, Any]


def skip_actor_imports() -> None:
    """Getting a handle imports the actor's code, which takes half a second or more.

    Kept from that, Ray makes a handle that works as well, except that it takes only keyword arguments.
    """
    unwanted = ("ray.dashboard.modules.job.job_supervisor", "ray.train")
    sys.modules.update(dict.fromkeys(unwanted))  # type: ignore[arg-type]
    logging.getLogger("ray._private.function_manager").disabled = True  # it would complain of each such handle


def run_in_each(actors: list[Any], function: Any, **arguments: Any) -> list[Any]:
    """Calls `function(actor, **arguments)` inside each actor's process."""
    return list(ray.get([actor.__ray_call__.remote(fn=function, **arguments) for actor in actors], timeout=30))


def run_in(actor: Any, function: Any, **arguments: Any) -> Any:
    return run_in_each([actor], function, **arguments)[0]


def find_supervisor(job: str) -> Any:
    """The actor that started a job's entrypoint. None if it has gone, as it does when the job ends."""
    try:
        return ray.get_actor(JOB_ACTOR_NAME_TEMPLATE.format(job_id=job), SUPERVISOR_ACTOR_RAY_NAMESPACE)
    except ValueError:
        return None


class ActorTable:
    """The GCS's list of actors. Ray Train's have no names, so this is the only way to them."""

    def __init__(self) -> None:
        self.gcs = ray._raylet.GlobalStateAccessor(ray._private.state.state.gcs_options)
        self.gcs.connect()

    def alive(self, job_id: str, module: str) -> list[Any]:
        """The rows of a job's live actors whose class is defined in this module or package."""
        rows = map(gcs_pb2.ActorTableData.FromString, self.gcs.get_actor_table(ray.JobID.from_hex(job_id), "ALIVE"))
        return [
            row for row in rows if row.function_descriptor.python_function_descriptor.module_name.startswith(module)
        ]


def handle_to(row: Any) -> Any:
    handle = core_worker_pb2.ActorHandle(
        actor_id=row.actor_id,
        owner_id=row.parent_id,
        owner_address=row.owner_address,
        creation_job_id=row.job_id,
        actor_creation_task_function_descriptor=row.function_descriptor,
        actor_cursor=ray.ObjectRef.nil().binary(),
        max_pending_calls=-1,
    )
    core_worker = ray._private.worker.global_worker.core_worker
    return core_worker.deserialize_and_register_actor_handle(handle.SerializeToString(), None, True)
