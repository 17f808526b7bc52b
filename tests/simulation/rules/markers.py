"""Finds the comments that mark a rule in the source, and the code that each one marks.

A marker is a comment on a line of its own, such as `# Safety rule (holder 3): deadline-ends-term`.
It marks the statement that follows it. Inside an expression, it marks the operand, argument or
element that follows it. Its name is all that ties a mutant to it, so the code can be reformatted or
moved to another file.
"""

import ast
import functools
import re
from pathlib import Path

import attrs

import aioleader
import tests.simulation

# The simulation has copies of a few parts of the runtime, which have markers of their own.
PACKAGES = [aioleader, tests.simulation]
MARKER = re.compile(r" *# (?P<kind>Safety rule|Rule)(?: \(.+\))?: (?P<name>[a-z0-9-]+)")


@attrs.frozen
class Marker:
    name: str
    is_safety: bool
    module: str
    path: Path
    code_starts_at: tuple[int, int]  # The line and column of the first code after the comment.

    def marked_node(self, tree):
        nodes = [
            node
            for node in ast.walk(tree)
            if hasattr(node, "lineno") and _start(node) >= self.code_starts_at
        ]
        # The walk yields parents first, so this is the largest of the nodes that start there.
        node = min(nodes, key=_start)
        # `a or b` starts where `a` does. To mark a whole condition, mark its statement.
        if isinstance(node, ast.BoolOp) and _start(node) == self.code_starts_at:
            return node.values[0]
        return node


def _start(node):
    return node.lineno, node.col_offset


@functools.cache
def markers_in(package):
    folder, found = Path(package.__file__).parent, []
    for path in sorted(folder.rglob("*.py")):
        parts = path.relative_to(folder).with_suffix("").parts
        module = ".".join([package.__name__, *parts]).removesuffix(".__init__")
        waiting = []
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
            code = line.lstrip()
            if match := MARKER.fullmatch(line):
                waiting.append((match["name"], match["kind"] == "Safety rule"))
            elif waiting and code and not code.startswith("#"):
                start = (number, len(line) - len(code))
                found += [Marker(name, safety, module, path, start) for name, safety in waiting]
                waiting = []
    return found


def marker_named(name):
    found = [each for package in PACKAGES for each in markers_in(package) if each.name == name]
    if len(found) != 1:
        raise LookupError(
            f"The source has {len(found)} markers named {name}, and must have one. Put a comment "
            f"such as '# Safety rule: {name}' above the code that keeps this rule, and only there."
        )
    return found[0]
