"""Removes secrets from what a credential plugin printed on stderr, so that it can be logged."""

import re
from collections.abc import Iterable

MAX_LENGTH = 1000

_HIDDEN = "..."
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|passphrase|credential|key)"
_URL = re.compile(r"(https?://)(?:[^\s/]*@)?([^\s?#]*)")
_PEM = re.compile(r"-----BEGIN.*?(?:-----END[^\n]*|\Z)", re.DOTALL)
_LONG_WORD = re.compile(r"[\w+/=.~-]{32,}")
_LONG_URL_SEGMENT = re.compile(r"[^/]{32,}")
# In each pattern the first group is a label such as "token=", and the rest is the secret to hide.
# A value after a colon must have a digit, so that "cannot get token: expired" stays readable.
_LABELLED = [
    re.compile(rf"""({_SECRET_NAME}\w*(?:=|["']: ?))(?:"[^"\n]*"|'[^'\n]*'|[^\s&]+)""", re.I),
    re.compile(rf"({_SECRET_NAME}\w*: ?)(?=\S{{6}})\S*\d\S*", re.I),
    re.compile(r"(password: ?|\bBearer |\bBasic )\S+", re.I),
    re.compile(r"(://)[^\s/]*(?=@)"),
]


def secret_values(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """The values among variables or flags whose names suggest a secret."""
    named = [value.strip() for name, value in pairs if re.search(_SECRET_NAME, name, re.I)]
    # A short value such as "1" or "true" is a switch. Hiding it everywhere would garble the text.
    return [value for value in named if len(value) >= 6]


def redact(text: str, secrets: Iterable[str]) -> str:
    """Return `text` on one line of bounded length, without `secrets` or what looks like one."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)  # Remove the terminal's colour codes.
    text = re.sub(r"\S+", lambda word: _hide_long_parts(word[0]), _PEM.sub(_HIDDEN, text))
    for pattern in _LABELLED:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    text = " | ".join(filter(None, (" ".join(line.split()) for line in text.splitlines())))
    if len(text) > MAX_LENGTH:  # Keep both ends, as a Python traceback has its cause last.
        text = f"{text[: MAX_LENGTH // 2]} {_HIDDEN} {text[-MAX_LENGTH // 2 :]}"
    return text


def _hide_long_parts(word: str) -> str:
    """Hide each part of `word` that is long enough to be a token. The user needs to see a login
    URL, so its host is kept, and only the long segments of its path are hidden."""
    if len(word) > MAX_LENGTH:
        return _HIDDEN
    if not (url := _URL.search(word)):
        return _LONG_WORD.sub(_HIDDEN, word)
    before = _LONG_WORD.sub(_HIDDEN, word[: url.start()])
    after = _LONG_WORD.sub(_HIDDEN, word[url.end() :])
    host, slash, path = url[2].partition("/")
    return before + url[1] + host + slash + _LONG_URL_SEGMENT.sub(_HIDDEN, path) + after
