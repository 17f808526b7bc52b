"""Validates the `selector` option of `LeaderLabel`."""

import re

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import check_label, quoted

LONGEST_SELECTOR = 4096
"""It is sent in a URL, and proxies refuse much longer ones."""

_WORD = r"[^\s!=<>(),]"
_COMMA_OUTSIDE_BRACKETS = r",(?![^(]*\))"
_REQUIREMENT = re.compile(
    rf"!\s*(?P<absent>{_WORD}+)"
    rf"|(?P<key>{_WORD}+)"
    rf"(?:\s*(?:==?|!=|[<>](?=\s*[0-9]+$))\s*(?P<value>{_WORD}*)"
    r"|\s+(?:in|notin)\s*\((?P<values>[^()]*)\))?"
)


def check_selector(selector: str, leader_key: str) -> str:
    if not isinstance(selector, str) or not selector.strip():
        raise ConfigurationError(
            f"selector={quoted(selector)} must be a string that picks this application's pods, "
            "such as 'app=web': an empty one would match every pod of the namespace"
        )
    if len(selector) > LONGEST_SELECTOR:
        raise ConfigurationError(
            f"selector= has {len(selector):,} characters: give at most {LONGEST_SELECTOR}, such as "
            "'app=web'"
        )
    for requirement in re.split(_COMMA_OUTSIDE_BRACKETS, selector):
        if _checked_key(requirement.strip(), selector) == leader_key:
            raise ConfigurationError(
                f"selector={quoted(selector)} must pick leader and followers alike: take "
                f"{leader_key!r} out of it, and keep that for the Service's selector"
            )
    return selector


def _checked_key(requirement: str, selector: str) -> str:
    found = _REQUIREMENT.fullmatch(requirement)
    if not found:
        raise ConfigurationError(
            f"selector={quoted(selector)} is not a label selector, because of "
            f"{quoted(requirement)}: write it as for `kubectl get pods -l`, such as "
            "'app=web,tier in (front,edge)'"
        )
    key = found["absent"] or found["key"]
    for value in (found["value"] or found["values"] or "").split(","):
        check_label(key, value.strip())
    return key
