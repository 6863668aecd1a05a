"""Reads the YAML or JSON that users give us. Errors give positions and never quote it: it may hold secrets."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any, ClassVar

import yaml

from changeover.api.errors import Refused
from changeover.objects import Obj, dig
from changeover.words import some

LARGEST_FILE = 1 << 20
DEEPEST = 64
MOST_NODES = 100_000


class _Loader(yaml.CSafeLoader):
    """Reads YAML as kubectl and KubeRay do, and refuses a key that is given twice."""

    yaml_implicit_resolvers: ClassVar[Any] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"])
        return {_key(key): value for key, value in super().construct_mapping(node, deep).items()}


def _unique(pairs: list[tuple[str, Any]]) -> Obj:
    for key, times in Counter(key for key, _ in pairs).most_common(1):
        if times > 1:
            raise Refused(f"it repeats the key {key[:40]!r}")
    return dict(pairs)


def _key(key: object) -> str:
    return key if isinstance(key, str) else json.dumps(key)


def _float(loader: _Loader, node: Any) -> float:
    number = loader.construct_yaml_float(node)
    return int(number) if number.is_integer() and abs(number) < 1e21 else number


# Go's rules, where PyYAML's differ: 1e-3 is a number, y is true, and 12:30 and dates are text.
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"[yYnN]|yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "int": r"[-+]?(0b[01_]+|0x[\da-fA-F_]+|0o?[0-7_]+|0|[1-9][\d_]*)",
    "float": r"[-+]?(\.\d+|\d[\d_]*(\.\d*)?)([eE][-+]?\d+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
_Loader.bool_values = _Loader.bool_values | {"y": True, "n": False}
_Loader.add_constructor("tag:yaml.org,2002:float", _float)
for _tag in ("timestamp", "binary", "set", "omap", "pairs"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: str(node.value))


def _measure(text: str | bytes) -> None:
    """Refuses deep nesting, and aliases that expand without bound, before anything is built."""
    total, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, MOST_NODES)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        if len(opened) > DEEPEST:
            raise Refused(f"it nests more than {DEEPEST} levels deep")
        if total > MOST_NODES:
            raise Refused(f"it holds more than {MOST_NODES} values once its aliases are expanded")


def documents(text: str | bytes, what: str) -> list[Any]:
    try:
        if len(text) > LARGEST_FILE:
            raise Refused("it is larger than 1 MiB")
        with suppress(ValueError):  # YAML reads all JSON except the way that it escapes emoji
            text = json.dumps(json.loads(text, object_pairs_hook=_unique), ensure_ascii=False)
        _measure(text)
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except RecursionError:
        raise Refused(f"cannot read {what}: it nests more than {DEEPEST} levels deep") from None
    except Refused as error:
        raise Refused(f"cannot read {what}: {error}") from None
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and so meets its own limit before ours
            raise Refused(f"cannot read {what}: it nests more than {DEEPEST} levels deep") from None
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "its end"
        raise Refused(f"cannot read {what}: it is not valid YAML or JSON at {line}") from None
    except yaml.YAMLError, ValueError:
        raise Refused(f"cannot read {what}: it is not YAML or JSON in UTF-8 or UTF-16") from None


def rayservice(text: str | bytes, name: str, namespace: str) -> Obj:
    """The named RayService, out of everything in a file."""
    listed = documents(text, "the manifest")
    objects = [obj for d in listed for obj in (d["items"] if isinstance(dig(d, "items"), list) else [d])]
    found = [o for o in objects if dig(o, "kind") == "RayService" and dig(o, "metadata", "name") == name]
    here = [o for o in found if dig(o, "metadata", "namespace", default=namespace) == namespace]
    if found and not here:
        raise Refused(f"the manifest puts {name} in namespace {found[0]['metadata']['namespace']}, not {namespace}")
    if len(here) != 1:
        names = (f"{dig(o, 'kind')}/{dig(o, 'metadata', 'name', default='')}" for o in objects if dig(o, "kind"))
        held = some(ascii(each[:80]) for each in names) or "nothing with a kind"
        raise Refused(f"the manifest must hold one RayService named {name}, and holds {held}")
    if not isinstance(here[0].get("spec"), dict):
        raise Refused(f"the manifest's RayService {name} has no spec")
    metadata = {key: value for key, value in here[0]["metadata"].items() if key in ("name", "labels")}
    return {"kind": "RayService", "metadata": metadata, "spec": here[0]["spec"]}


def patch(text: str) -> Obj | list[Obj]:
    found = documents(text, "the patch")
    body = found[0] if len(found) == 1 else None
    if isinstance(body, dict) and body.keys() == {"spec"} and isinstance(body["spec"], dict):
        return body
    if body and isinstance(body, list) and all(map(_changes_only_the_spec, body)):
        return body
    raise Refused('the patch must change only the spec: {"spec": {...}}, or a JSON patch with paths under /spec/')


def _changes_only_the_spec(operation: Any) -> bool:
    changed = ("path", "from") if dig(operation, "op") == "move" else ("path",)
    return all(str(dig(operation, key)).startswith("/spec/") for key in changed)
