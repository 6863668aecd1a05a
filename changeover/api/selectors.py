"""Kubernetes' grammar for label selectors. A schedule's is not sent to an API server until the schedule fires."""

import re

_NAME = r"[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_KEY = rf"(?:(?=[^/]{{1,253}}/){_DNS_LABEL}(?:\.{_DNS_LABEL})*/)?{_NAME}"
_VALUE = rf"\s*+(?:{_NAME})?\s*+"
_TEST = rf"\s*(?:==?|!=){_VALUE}|\s*[<>]\s*\d{{1,18}}|\s+(?:in|notin)\s*\({_VALUE}(?:,{_VALUE})*\)"
_REQUIREMENT = rf"\s*+(?:!\s*{_KEY}|{_KEY}(?:{_TEST})?)\s*+"
_SELECTOR = re.compile(rf"{_REQUIREMENT}(?:,{_REQUIREMENT})*", re.ASCII)


def is_valid(selector: str) -> bool:
    return bool(_SELECTOR.fullmatch(selector))
