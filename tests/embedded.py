"""Runs commands with no Temporal configured, and a state folder of the test's own."""

import json


class Embedded:
    def __init__(self, env):
        self.env, self.state = env, env.folder / "state"
        self.variables = {
            "TEMPORAL_ADDRESS": None,
            "XDG_STATE_HOME": str(self.state),
            "XDG_CONFIG_HOME": str(self.state),
        }

    async def cli(self, *words, **variables):
        return await self.env.cli(*words, **self.variables | variables)

    @property
    def home(self):
        (folder,) = self.state.glob("changeover/*/")
        return folder

    @property
    def servers(self):
        return [json.loads(address.read_text()) for address in self.state.glob("changeover/*/address.json")]

    @property
    def server(self):
        return json.loads((self.home / "address.json").read_text())
