"""One rule, the edit that takes it out, and the story that then fails."""

import inspect
import textwrap
from collections.abc import Callable
from contextlib import contextmanager
from types import CodeType

import attrs


@attrs.frozen
class Mutant:
    rule: str
    function: Callable | property
    old: str
    new: str
    story: Callable
    safety: bool = False
    """Whether a promise rests on it: one leader, rising tokens, or those of saves and slots."""
    beyond_the_search: str = ""
    """Why no history can show that, so that only the story does."""
    topic: str = "elections"
    """That of the families which are searched for it."""

    @property
    def is_for_the_search(self):
        return self.safety and not self.beyond_the_search

    @contextmanager
    def applied(self):
        """Swap the function's code in this process alone. No file changes."""
        function = getattr(self.function, "fget", self.function)
        function = getattr(function, "__func__", function)
        source = textwrap.dedent(inspect.getsource(function))
        if source.count(self.old) != 1:
            raise LookupError(f"{function.__qualname__} must contain {self.old!r} exactly once")
        module = compile(source.replace(self.old, self.new), f"<without {self.rule}>", "exec")
        codes = (code for code in module.co_consts if isinstance(code, CodeType))
        (mutated,) = (code for code in codes if code.co_name == function.__name__)
        original, function.__code__ = function.__code__, mutated
        try:
            yield
        finally:
            function.__code__ = original
