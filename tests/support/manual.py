"""The examples in the README and the manual."""

import re

import attrs

from tests.support.paths import CHECKOUT

_BLOCK = re.compile(r"^(?:<!-- test: (\w+) -->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@attrs.frozen
class Example:
    """`kind` comes from a `<!-- test: KIND -->` line just before the block."""

    place: str
    kind: str
    code: str


def examples(pattern, language="python"):
    found = []
    for page in sorted(CHECKOUT.glob(pattern)):
        text = page.read_text()
        for block in _BLOCK.finditer(text):
            if block[2] == language:
                line = text.count("\n", 0, block.start()) + 1
                place = f"{page.relative_to(CHECKOUT)}:{line}"
                found.append(Example(place, block[1] or "script", block[3]))
    return found


def recipes():
    """Return the files of the kind `recipe`, by the name that each gives in its first line."""
    found = [each for kind in ("python", "sh", "sql") for each in examples("docs/**/*.md", kind)]
    return {each.code.split()[1]: each.code for each in found if each.kind == "recipe"}


def deployed_application():
    """Return the app.py that the guide deploys."""
    (application,) = examples("docs/guide/deploy.md")
    return application.code
