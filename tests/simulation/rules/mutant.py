"""One rule, the edit that takes it out, and the test that then fails."""

import ast
import importlib
from collections.abc import Callable
from contextlib import contextmanager
from types import CodeType

import attrs

from tests.simulation.rules.markers import marker_named


@attrs.frozen
class Mutant:
    rule: str
    """The name in the marker above the code that keeps the rule."""
    edit: Callable
    """One of the `edits`."""
    test: Callable | None = None
    beyond_the_search: str = ""
    """Why no history can show that a safety rule is missing, so that only the test does."""
    topic: str = "elections"
    """That of the families which are searched for it."""

    @property
    def safety(self):
        """Whether a promise rests on it: one leader, rising tokens, or those of saves and slots."""
        return marker_named(self.rule).is_safety

    @property
    def is_for_the_search(self):
        return self.safety and not self.beyond_the_search

    @contextmanager
    def applied(self):
        """Swap the code of the marked function in this process alone. No file changes."""
        marker = marker_named(self.rule)
        tree = ast.parse(marker.path.read_bytes())
        node = marker.marked_node(tree)
        function, definition = _function_around(node, tree, importlib.import_module(marker.module))
        self.edit(definition, node)
        module = compile(ast.fix_missing_locations(tree), f"<without {self.rule}>", "exec")
        original = function.__code__
        (mutated,) = (code for code in _codes(module) if code.co_qualname == original.co_qualname)
        function.__code__ = mutated
        try:
            yield
        finally:
            function.__code__ = original


def _function_around(node, scope, owner):
    """Return the function or method that contains `node`, and its definition.

    `scope` is the syntax tree of `owner`, which is a module or a class.
    """
    (definition,) = (each for each in scope.body if each.lineno <= node.lineno <= each.end_lineno)
    member = vars(owner)[definition.name]
    if isinstance(definition, ast.ClassDef):
        return _function_around(node, definition, member)
    member = getattr(member, "fget", member)  # A property.
    return getattr(member, "__func__", member), definition  # A class method or static method.


def _codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
