"""Tells a change to a RayService's spec from another spelling of the same spec.

KubeRay reads a spec into Go types, and both hashes and writes back what comes out of them. An empty value mostly means
the same as none, but not where the Go field is a pointer: `emptyDir: {}`, `runAsUser: 0`, `privileged: false`. So a
zero, a false or an empty struct counts as a value unless its field is listed here.
"""

import math
import re
from fractions import Fraction
from typing import Any

from changeover.objects import Obj


def _fields(patterns: str) -> re.Pattern[str]:
    """Matches the paths that end in one of these. A list adds nothing to the path of its items."""
    return re.compile(f".*/(?:{'|'.join(patterns.split())})")


# Maps of the user's own keys, in which an empty string is a value.
_MAPS = _fields("""
    annotations labels matchLabels nodeSelector headServiceAnnotations rayStartParams volumeAttributes userAnnotations
    flexVolume/options (head|serve)Service/spec/selector (headGroupSpec|workerGroupSpecs)/resources
    limits requests overhead
""")
# Fields that are no pointers, so that Go cannot tell {}, 0 or false from nothing.
_PLAIN = _fields("""
    metadata scaleStrategy (containers|initContainers|volumeClaimTemplate/spec)/resources
    (head|serve)Service/(spec|status) loadBalancer
    hostIPC hostNetwork hostPID stdin stdinOnce tty publishNotReadyAddresses excludeHeadPodFromServeSvc
    (?!csi/|azureDisk/)[^/]+/readOnly hostPort nodePort healthCheckNodePort targetPort
    (liveness|readiness|startup)Probe/(initialDelaySeconds|timeoutSeconds|periodSeconds|(success|failure)Threshold)
    rayservice/suspend
""")
# Strings that are pointers, and collections that Go writes even when they are empty.
_KEPT_WHEN_EMPTY = _fields("""
    storageClassName volumeAttributesClassName runtimeClassName hostnameOverride loadBalancerClass appProtocol apiGroup
    hostPath/type options/value grpc/service (csi|azureDisk)/fsType authOptions/secretName ingressOptions/(host|path)
    (autoscalerOptions|collectorOptions)/(image|imagePullPolicy) rayStartParams projected/sources nodeSelectorTerms
""")
_QUANTITIES = _fields("(limits|requests|overhead)/[^/]+ emptyDir/sizeLimit resourceFieldRef/divisor storage/size")
# What a field is when it is left out: the CRD's defaults, and the zero that Go writes for a divisor.
_DEFAULTS = {
    "/workerGroupSpecs/replicas": 0,
    "/workerGroupSpecs/minReplicas": 0,
    "/workerGroupSpecs/maxReplicas": 2**31 - 1,
    "/workerGroupSpecs/numOfHosts": 1,
    "/workerGroupSpecs/priority": 0,
    "/containers/ports/protocol": "TCP",
    "/initContainers/ports/protocol": "TCP",
    "/spec/ports/protocol": "TCP",
    "/networkPolicy/mode": "DenyAll",
    "/resourceFieldRef/divisor": "0",
}
_ROOT = "/rayservice"

_QUANTITY = re.compile(r"([+-]?)(\d*)\.?(\d*)(?:([KMGTPE])i|[eE]([+-]?\d{1,2})|([numkMGTPE]?))")
_BINARY = ("", "K", "M", "G", "T", "P", "E")
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}


def canonical(spec: Obj) -> Obj:
    """The one spelling of all the specs that are the same to KubeRay. It is for comparing, not for writing."""
    return dict(_canonical(spec, _ROOT))


def same(one: Obj, other: Obj) -> bool:
    return canonical(one) == canonical(other)


def spelled_like(stored: Obj, wanted: Obj) -> Obj:
    """The wanted spec, in which whatever has not changed is spelled as it is stored. So what we take for no change is
    never written, and cannot start a new cluster even if we are wrong."""
    return dict(_spelled_like(stored, wanted, _ROOT))


def _spelled_like(stored: Any, wanted: Any, path: str) -> Any:
    if isinstance(stored, list) and isinstance(wanted, list):
        paired = [_spelled_like(old, new, path) for old, new in zip(stored, wanted, strict=False)]
        return paired + wanted[len(stored) :]
    if not (isinstance(stored, dict) and isinstance(wanted, dict)):
        return wanted
    old, new = _canonical(stored, path), _canonical(wanted, path)
    result = {key: value for key, value in stored.items() if old.get(key) == new.get(key)}
    for key in (key for key in wanted if old.get(key) != new.get(key)):
        result[key] = _spelled_like(stored.get(key), wanted[key], _below(path, key))
    return result


def _below(path: str, key: str) -> str:
    return f"{path}/{'*' if _MAPS.fullmatch(path) else key}"


def _canonical(value: Any, path: str) -> Any:
    if isinstance(value, list):
        return [_canonical(item, path) for item in value]
    if isinstance(value, dict):
        fields = {key: _canonical(field, _below(path, key)) for key, field in value.items() if field is not None}
        return {key: field for key, field in fields.items() if not _implied(field, _below(path, key))}
    return quantity(value) if _QUANTITIES.fullmatch(path) else value


def _implied(value: Any, path: str) -> bool:
    """Whether the field would be the same if it were left out."""
    if any(path.endswith(field) and value == default for field, default in _DEFAULTS.items()):
        return True
    if value or path.endswith("/*") or _KEPT_WHEN_EMPTY.fullmatch(path):
        return False
    return isinstance(value, str | list) or bool(_MAPS.fullmatch(path) or _PLAIN.fullmatch(path))


def quantity(written: object) -> str:
    """As Go writes a Quantity. It keeps the kind of suffix, so 2048Mi is 2Gi, but 2147483648 is not."""
    text = str(written)
    if not (found := _QUANTITY.fullmatch(text)) or not (found[2] or found[3]):
        return text
    sign, whole, fraction, binary, exponent, decimal = found.groups()
    digits = (whole.lstrip("0") or "0") + fraction
    scale = (int(exponent) if exponent else _DECIMAL[decimal or ""]) - len(fraction)
    power = _BINARY.index(binary or "")
    # Go leaves alone whatever looks canonical at a glance, such as 1.500.
    if binary and not fraction and int(digits) % 8 and len(digits) + 3 * power <= 14:
        return text
    if not binary and scale % 3 == 0 and scale >= -9 and len(digits) <= 18 and not re.search("^0|000$", digits):
        return text
    nanos = math.ceil(int(digits) * Fraction(10) ** (scale + 9) * 1024**power)
    if not nanos:
        return "0"
    sign = sign.strip("+")
    if binary and nanos % 10**9 == 0 and (size := nanos // 10**9) >= 1024:
        power = max(power for power in range(len(_BINARY)) if size % 1024**power == 0)
        return f"{sign}{size // 1024**power}{_BINARY[power]}{'i' if power else ''}"
    number, scale = nanos, -9
    while number % 1000 == 0:
        number, scale = number // 1000, scale + 3
    suffix = next((suffix for suffix, known in _DECIMAL.items() if known == scale), None)
    return f"{sign}{number}{f'e{scale}' if suffix is None or (exponent and scale) else suffix}"
