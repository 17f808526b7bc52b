"""What a plugin printed on stderr, made fit for an error message and a log."""

import re
from collections.abc import Iterable

MAX_LENGTH = 1000

_HIDDEN = "..."
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|passphrase|credential|key)"
_URL = re.compile(r"(https?://)(?:[^\s/]*@)?([^\s?#]*)")
_PEM = re.compile(r"-----BEGIN.*?(?:-----END[^\n]*|\Z)", re.DOTALL)
_LONG_WORD = re.compile(r"[\w+/=.~-]{32,}")
_LONG_URL_SEGMENT = re.compile(r"[^/]{32,}")
# The first group of each is a label, and what follows it is a secret. A value after a colon must
# have a digit, or "cannot get token: expired" would lose its point.
_LABELLED = [
    re.compile(rf"""({_SECRET_NAME}\w*(?:=|["']: ?))(?:"[^"\n]*"|'[^'\n]*'|[^\s&]+)""", re.I),
    re.compile(rf"({_SECRET_NAME}\w*: ?)(?=\S{{6}})\S*\d\S*", re.I),
    re.compile(r"(password: ?|\bBearer |\bBasic )\S+", re.I),
    re.compile(r"(://)[^\s/]*(?=@)"),
]


def secret_values(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """The values among variables or flags whose names suggest a secret."""
    named = [value.strip() for name, value in pairs if re.search(_SECRET_NAME, name, re.I)]
    return [value for value in named if len(value) >= 6]  # Not the "1" or "true" of a switch.


def redact(text: str, secrets: Iterable[str]) -> str:
    """Return `text` on one line of bounded length, without `secrets` or what looks like one."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)  # Colours.
    text = re.sub(r"\S+", lambda word: _hide_long_parts(word[0]), _PEM.sub(_HIDDEN, text))
    for pattern in _LABELLED:
        text = pattern.sub(rf"\1{_HIDDEN}", text)
    text = " | ".join(filter(None, (" ".join(line.split()) for line in text.splitlines())))
    if len(text) > MAX_LENGTH:  # The cause may stand first, or last as in a Python traceback.
        text = f"{text[: MAX_LENGTH // 2]} {_HIDDEN} {text[-MAX_LENGTH // 2 :]}"
    return text


def _hide_long_parts(word: str) -> str:
    """Hide each run that is long enough to be a token. A URL to log in at is long too, so its
    host and path are judged segment by segment."""
    if len(word) > MAX_LENGTH:
        return _HIDDEN
    if not (url := _URL.search(word)):
        return _LONG_WORD.sub(_HIDDEN, word)
    before = _LONG_WORD.sub(_HIDDEN, word[: url.start()])
    after = _LONG_WORD.sub(_HIDDEN, word[url.end() :])
    host, slash, path = url[2].partition("/")
    return before + url[1] + host + slash + _LONG_URL_SEGMENT.sub(_HIDDEN, path) + after
