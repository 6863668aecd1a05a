"""What must stay out of workflow history lives in Secrets that the target owns."""

import base64
import json
import secrets as random

from changeover import manifests, names
from changeover.api.errors import Refused
from changeover.api.requests import ObjectRequest
from changeover.kube.client import Kube
from changeover.objects import Obj, Query, dig, label, name, namespace, owner_reference, uid, walk

_ONCE = "changeover.io/single-use"


def _where(namespace: str, uid: str, purpose: str) -> Query:
    return Query("Secret", namespace, f"changeover-{uid}-{purpose}")


def _decode(secret: Obj | None) -> dict[str, str]:
    data = dig(secret, "data", default={})
    return {key: base64.b64decode(value).decode("utf-8-sig", "replace") for key, value in data.items()}


def _secret(target: Obj, secret_name: str, values: dict[str, str]) -> Obj:
    metadata = {
        "name": secret_name,
        "namespace": namespace(target),
        "ownerReferences": [owner_reference(target)],
    }
    return {"kind": "Secret", "metadata": metadata, "stringData": values}


async def load(kube: Kube, namespace: str, uid: str, purpose: str) -> dict[str, str]:
    return _decode(await kube.get(_where(namespace, uid, purpose)))


async def save(kube: Kube, target: Obj, purpose: str, values: dict[str, str]) -> None:
    """Sets these keys, and leaves the others."""
    where = _where(namespace(target), uid(target), purpose)
    if not await kube.edit(where, None, lambda _: {"stringData": values}):
        await kube.create(_secret(target, where.name, values))


async def stage(kube: Kube, target: Obj, request: ObjectRequest) -> ObjectRequest:
    """The request, with its private fields moved into a Secret."""
    given = {field: value for field in request.private if (value := getattr(request, field, None))}
    if "manifest" in given:  # only what is needed, and a mistake is refused before anything is stored
        given["manifest"] = json.dumps(
            manifests.rayservice(given["manifest"], name(target), namespace(target)), ensure_ascii=False
        )
    values = {field: "\n".join(value) if isinstance(value, list) else value for field, value in given.items()}
    secret: Obj = _secret(target, f"changeover-staged-{random.token_hex(6)}", values) | {"type": names.STAGED}
    secret["metadata"]["labels"] = {_ONCE: "true"}
    staged = await kube.create(secret)
    public = {field: value for field, value in request.json_value().items() if field not in given}
    return request.parse(public | {"staged": name(staged), "uid": uid(target)})


async def staged_fields(kube: Kube, namespace: str, staged: str | None) -> Obj:
    """A request's private fields, from the Secret that it names."""
    if not staged:
        return {}
    secret = await kube.get(Query("Secret", namespace, staged))
    # The type keeps a request from reading, through us, a Secret that was never meant for it.
    if dig(secret, "type") != names.STAGED:
        raise Refused(f"there is no Secret {staged} of type {names.STAGED}")
    values: Obj = _decode(secret)
    if stray := values.keys() - set(ObjectRequest.private):
        raise Refused(f"secret/{staged} has the unknown key {stray.pop()}; use {', '.join(ObjectRequest.private)}")
    if "probe_header" in values:
        values["probe_header"] = values["probe_header"].strip().splitlines()
    return values


async def unstage(kube: Kube, request: ObjectRequest) -> ObjectRequest:
    """The request, with its private fields put back."""
    private = await staged_fields(kube, request.namespace, request.staged)
    return request.parse(request.json_value() | private) if private else request


async def discard(kube: Kube, namespace: str, staged: str | None) -> None:
    """Deletes a Secret that the client staged. One that the user made is theirs."""
    where = Query("Secret", namespace, staged or "")
    if staged and (secret := await kube.get(where)) and label(secret, _ONCE):
        await kube.delete(where, uid(secret))


async def used_by(kube: Kube, pod: Obj) -> list[str]:
    """The values in the Secrets that a pod takes variables or files from."""
    nodes = [node for node in walk(pod["spec"]) if isinstance(node, dict)]
    references = [node.get(key) for node in nodes for key in ("secretKeyRef", "secretRef", "secret")]
    used = {dig(found, "name") or dig(found, "secretName") for found in references} - {None}
    found = [await kube.get(Query("Secret", namespace(pod), secret)) for secret in used]
    return [value.strip() for secret in found for value in _decode(secret).values()]
