"""What the process that tests fork from has ready."""

from importlib import import_module

from pydantic import BaseModel

from changeover import cli
from changeover.kube import login


def _build_validators(model):
    for subclass in model.__subclasses__():
        if subclass.__module__.startswith("changeover."):
            subclass.model_rebuild(raise_errors=False)
        _build_validators(subclass)


import_module("tests.worker")
for command in cli.main.list_commands(None):
    cli.main.get_command(None, command)
login.load_library()
_build_validators(BaseModel)
