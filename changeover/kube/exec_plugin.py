"""Runs a kubeconfig's exec plugin as kubectl does. The `kubernetes` package hides a plugin's prompts, waits for it
for ever, and carries on with no credentials when it fails."""

import asyncio
import base64
import json
import os
import signal
from contextlib import suppress

from pydantic import BaseModel, Field, ValidationError

from changeover.api.errors import Refused
from changeover.kube.kubeconfig import authority_of
from changeover.kube.kubeconfig_file import Endpoint, Exec
from changeover.objects import Obj

UNATTENDED_SECONDS = 60
_STDIN, _STDERR = 0, 2


class Credential(BaseModel):
    token: str = ""
    certificate: str = Field("", alias="clientCertificateData")
    key: str = Field("", alias="clientKeyData")


class _Output(BaseModel):
    api_version: str = Field(alias="apiVersion")
    status: Credential


async def run(plugin: Exec, endpoint: Endpoint) -> Credential:
    """The plugin writes its prompts and errors to our stderr. Its output is secret, and is never quoted."""
    interactive = plugin.interactive_mode != "Never" and os.isatty(_STDIN)
    if plugin.interactive_mode == "Always" and not interactive:
        raise _refusal(plugin, "needs a terminal, since its interactiveMode is Always")
    spec: Obj = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(endpoint)
    variables = {variable.name: variable.value for variable in plugin.env}
    variables["KUBERNETES_EXEC_INFO"] = json.dumps(
        {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    )
    try:
        output = _Output.model_validate_json(await _execute(plugin, variables, interactive))
    except ValidationError:
        raise _refusal(plugin, "did not print an ExecCredential") from None
    if output.api_version != plugin.api_version:
        raise _refusal(plugin, f"answered in another apiVersion than {plugin.api_version}")
    if not (output.status.token or (output.status.certificate and output.status.key)):
        raise _refusal(plugin, "gave neither a token nor a certificate and key")
    return output.status


async def _execute(plugin: Exec, variables: dict[str, str], interactive: bool) -> bytes:
    # Someone at a terminal may take their time to sign in, and can press Ctrl-C.
    attended = os.isatty(_STDIN) or os.isatty(_STDERR)
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args,
            env=os.environ | variables,
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=not attended,
        )
    except OSError as error:
        raise _refusal(plugin, f"cannot be run: {error.strerror}. {plugin.install_hint}".strip()) from None
    try:
        output, _ = await asyncio.wait_for(process.communicate(), None if attended else UNATTENDED_SECONDS)
    except (TimeoutError, asyncio.CancelledError) as error:
        with suppress(ProcessLookupError):
            (os.kill if attended else os.killpg)(process.pid, signal.SIGKILL)
        if isinstance(error, TimeoutError):
            raise _refusal(plugin, f"did not finish in {UNATTENDED_SECONDS} s; sign in from a terminal") from None
        raise
    if process.returncode:
        raise _refusal(plugin, f"exited with status {process.returncode}")
    return output


def _cluster_info(endpoint: Endpoint) -> Obj:
    fields = {"server", "insecure_skip_tls_verify", "tls_server_name", "proxy_url"}
    info = endpoint.model_dump(include=fields, exclude_defaults=True)
    if authority := authority_of(endpoint):
        info["certificate-authority-data"] = base64.b64encode(authority).decode()
    settings = (e.extension for e in endpoint.extensions if e.name == "client.authentication.k8s.io/exec")
    return info | {"config": next(settings, None)}


def _refusal(plugin: Exec, what: str) -> Refused:
    return Refused(f"the exec plugin {plugin.command} {what}")
