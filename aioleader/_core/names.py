"""Checks on the names that users give, and safe display of the names that others wrote."""

import re
from urllib.parse import urlsplit

from aioleader._core.errors import ConfigurationError, Option, OptionMessage

LONGEST_TEXT = 1024
"""The most characters in an option that is stored in Leases, such as an identity or an address."""

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = rf"{_LABEL}(?:\.{_LABEL})*"
_LABEL_TEXT = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"


def check_name(name: str, what: str = "Lease name") -> str:
    """Check the name of a Kubernetes object."""
    return _check(name, what, _SUBDOMAIN, 253, "lower-case letters, digits, '-' and '.'")


def check_namespace(namespace: str) -> str:
    return _check(namespace, "namespace", _LABEL, 63, "lower-case letters, digits and '-'")


def _check(name: object, what: str, pattern: str, longest: int, alphabet: str) -> str:
    if isinstance(name, str) and len(name) <= longest and re.fullmatch(pattern, name):
        return name
    text = name[:LONGEST_TEXT] if isinstance(name, str) else ""
    suggestion = re.sub(r"[^a-z0-9]+", "-", text.lower())[:longest].strip("-") or "billing"
    raise ConfigurationError(
        f"{quoted(name)} is not a valid {what}: use 1 to {longest} {alphabet}, with a letter or "
        f"digit at each end, such as {suggestion!r}"
    )


def check_label(key: str, value: str = "") -> None:
    """Check the key and the value of a Kubernetes label."""
    rule = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
    key_pattern = rf"(?:(?=[^/]{{1,253}}/){_SUBDOMAIN}/)?{_LABEL_TEXT}"
    if not isinstance(key, str) or not re.fullmatch(key_pattern, key):
        raise ConfigurationError(
            f"{quoted(key)} is not a valid label key: use {rule}, optionally after 'example.com/'"
        )
    if not isinstance(value, str) or not re.fullmatch(f"(?:{_LABEL_TEXT})?", value):
        raise ConfigurationError(
            f"{quoted(value)} is not a valid value of label {key!r}: use {rule}"
        )


def is_short_text(text: object) -> bool:
    """Whether `text` is a printable str, not blank, and short enough to store in a Lease."""
    if not isinstance(text, str) or len(text) > LONGEST_TEXT:
        return False
    return bool(text.strip()) and text.isprintable()


def check_successor(to: str) -> str:
    if is_short_text(to):
        return to
    raise ConfigurationError(
        OptionMessage(
            Option("to"), f"={quoted(to)} names no replica: give its identity, or its pod's name"
        )
    )


def check_identity(identity: str) -> str:
    if is_short_text(identity):
        return identity
    raise ConfigurationError(
        OptionMessage(
            Option("identity"),
            f"={quoted(identity)} cannot name a holder: give 1 to {LONGEST_TEXT} printable "
            "characters, or leave it out to get a unique one",
        )
    )


def check_address(address: str) -> str:
    if isinstance(address, str) and len(address) > LONGEST_TEXT:
        raise ConfigurationError(
            f"address has {len(address):,} characters, and every renewal would carry it: give a "
            f"URL of at most {LONGEST_TEXT}"
        )
    try:
        url = urlsplit(address) if isinstance(address, str) and address.isprintable() else None
        if url and url.scheme and url.hostname and url.port != 0 and "@" not in url.netloc:
            return address
    except ValueError:
        pass
    # The value is left out of the message, as it may hold a password.
    raise ConfigurationError(
        "address must be a URL with a scheme and a host, such as 'http://10.0.0.7:8000', and "
        "without credentials, since everyone who can read the Lease sees it"
    )


def check_bool(option: str, value: bool) -> bool:
    if not isinstance(value, bool):  # The string "false" would otherwise count as true.
        raise ConfigurationError(f"{option}={quoted(value)} is no bool: give True or False")
    return value


def quoted(value: object) -> str:
    """`repr(value)`, cut short so that a huge value does not bury the rest of a message."""
    try:
        return printable(repr(value))
    except ValueError:  # Python refuses to print an integer of over 4,300 digits.
        return f"<a huge {type(value).__name__}>"


def printable(text: str, longest: int = 300) -> str:
    """`text` on one short line with no control characters, fit for a log or a terminal."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:longest])
    return shown + "..." if len(text) > longest else shown
