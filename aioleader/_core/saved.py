"""What leaders save in the Lease, and its form there: `{"v":1,"seq":7,"values":{"cursor":42}}`."""

import json
from collections.abc import Iterable
from enum import StrEnum
from functools import cached_property
from typing import Any

import attrs

from aioleader._core.errors import ConfigurationError
from aioleader._core.json_text import compact, fields_of

FORMAT = 1
DEEPEST_NESTING = 32
DEEPEST_READ = 100
"""A deeper annotation counts as garbled. Python can parse some that it cannot copy or write."""


class Section(StrEnum):
    """The two annotations that hold saved data. They follow the same rules."""

    STATE = "aioleader/state"
    """The checkpoints of `Term.save`."""
    SCHEDULES = "aioleader/schedules"
    """What each schedule stores about its runs."""

    @property
    def contents(self) -> str:
        """This section's name in `aioleader state --clear`."""
        return "checkpoints" if self is Section.STATE else "schedules"

    @property
    def size_limit(self) -> int:
        """In bytes. Each renewal carries the data, and all annotations must fit in 256 KiB."""
        return 16 * 1024 if self is Section.STATE else 64 * 1024


@attrs.frozen
class Saved:
    """One annotation of saved data. It stays text, so writes keep it even if we cannot read it."""

    text: str | None = None

    @cached_property
    def _fields(self) -> dict[str, Any]:
        if self.text is None:
            return {"v": FORMAT, "seq": 0, "values": {}}
        fields = fields_of(self.text)
        brackets = self.text.count("[") + self.text.count("{")  # Deep nesting needs many.
        return {} if brackets > DEEPEST_READ and _is_deeper(fields, DEEPEST_READ) else fields

    @property
    def sequence(self) -> int:
        """A number that rises with each change. Later formats promise to keep the key `seq`."""
        return _number(self._fields, "seq")

    @property
    def written_on(self) -> int:
        """The Lease's version at the last save that recorded one, or 0.

        Sequence numbers cannot tell which of two copies was saved later, because a newcomer that
        found no data starts again from 1. The store's versions can, and need no clock.
        """
        return _number(self._fields.get("written"), "on")

    @property
    def order(self) -> tuple[int, int]:
        """A sort key for versions of the saved data. Each sorts after the one it was made from."""
        return self.written_on, self.sequence

    @property
    def is_dated(self) -> bool:
        """Whether `written_on` was recorded by the last change to this data.

        An older aioleader (commit 1837843) and `aioleader state` raise the sequence number but
        leave `written_on` as it is, so their changes may be of any age.
        """
        return 0 < self.sequence == _number(self._fields.get("written"), "seq")

    @property
    def values(self) -> dict[str, Any] | None:
        """The saved values, or `None` if garbled or in a newer format. Do not change the dict."""
        values = self._fields.get("values") if self._fields.get("v") == FORMAT else None
        return values if isinstance(values, dict) else None

    @property
    def size(self) -> int:
        """The bytes that count towards the size limit.

        The bookkeeping key `written` is left out, as it can grow while the values stay the same.
        """
        counted = {key: value for key, value in self._fields.items() if key != "written"}
        return len(compact(counted))

    def supersedes(self, own: "Saved") -> bool:
        """Whether this data, found in the Lease, should replace the holder's data `own`.

        It should only if it was saved later. Data with no `written` key was edited by an operator,
        and counts as later if its sequence number is higher.
        """
        if own.values is None or self.values is None:
            return own.values is None
        if "written" not in self._fields:
            return self.sequence > own.sequence
        # Safety rule (save 3): stale-copy-is-not-adopted
        return self.order > own.order

    def as_restored(self) -> "Saved":
        """This data as it is to be written back to a Lease that has lost it.

        Data from an older aioleader (commit 1837843) has no `written` key, and gets an empty one.
        Otherwise it would look like an operator's edit, and a newcomer would adopt it in place of
        its own saves.
        """
        if self.values is None or "written" in self._fields:
            return self
        return Saved(compact(self._fields | {"written": {}}))

    def changed(
        self, changes: Iterable[tuple[str, object]], least_sequence: int = 0, written_on: int = 0
    ) -> "Saved":
        """This data with `changes` applied, and a higher sequence number. `None` removes a key.

        `written_on` is the version of the Lease that the write will be conditional on. If it is
        given, it is recorded, so that replicas can tell which of two copies of the data was saved
        later.
        """
        # Safety rule (save 1): save-keeps-other-keys
        values = dict(self.values or {})
        for key, value in changes:
            if value is None:
                values.pop(key, None)
            else:
                values[key] = value
        known = self._fields if self.values is not None else {}
        # Safety rule (save 3): each-save-raises-sequence
        sequence = max(self.sequence + 1, least_sequence)
        fields = known | {"v": FORMAT, "seq": sequence, "values": values}
        if written_on:
            # Never lower `on`. Data that was copied from another cluster may have a higher version
            # than this cluster's, and would then look later than all of our saves.
            fields["written"] = {"on": max(written_on, self.written_on), "seq": sequence}
        return Saved(compact(fields))


class SizeTally:
    """Keeps track of how much of a section's limit is used, while one key after another changes.

    Encoding the whole section for each change would block the event loop when thousands of saves
    come at once. The histories of schedules do not count, since each schedule leaves its own out
    when room is short.
    """

    def __init__(self, section: Section, saved: Saved) -> None:
        self._section = section
        self._values = dict(saved.values or {})
        counted = {key: self._counted(value) for key, value in self._values.items()}
        # This counts a comma after each entry, also after the last one, which has none.
        self._size = saved.size - len(compact(self._values)) + len(compact(counted))
        self._size += bool(counted)

    def has_room_for(self, key: str, value: object) -> bool:
        return self._size + self._growth(key, value) - 1 <= self._section.size_limit

    def set(self, key: str, value: object) -> None:
        """`None` removes the key."""
        self._size += self._growth(key, value)
        if value is None:
            self._values.pop(key, None)
        else:
            self._values[key] = value

    def _growth(self, key: str, value: object) -> int:
        old = self._entry_size(key, self._values[key]) if key in self._values else 0
        return (0 if value is None else self._entry_size(key, value)) - old

    def _entry_size(self, key: str, value: object) -> int:
        return len(compact({key: self._counted(value)})) - len("{}") + len(",")

    def _counted(self, value: object) -> object:
        if self._section is Section.SCHEDULES and isinstance(value, dict):
            return {name: each for name, each in value.items() if name != "history"}
        return value


def _number(fields: object, key: str) -> int:
    number = fields.get(key) if isinstance(fields, dict) else None
    return number if type(number) is int and 0 < number < 2**63 else 0


def _is_deeper(value: Any, depth: int) -> bool:
    level = [value]
    while level and depth >= 0:
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        depth -= 1
    return depth < 0


NOTHING_SAVED = dict.fromkeys(Section, Saved())
"""Most records share this one dict, which makes them quick to compare. Never change it."""


def unreadable_message(section: Section) -> str:
    return (
        f"the Lease's annotation {section.value} is garbled, or from a newer aioleader: upgrade "
        f"aioleader here, or remove it with 'aioleader state NAME --clear {section.contents}'"
    )


def check_key(key: object) -> str:
    if not isinstance(key, str) or not 0 < len(key) <= 253:
        kind = f"{len(key)} characters" if isinstance(key, str) else f"a {type(key).__name__}"
        raise ConfigurationError(f"a checkpoint's key is a str of 1 to 253 characters, not {kind}")
    return key


def copy_as_json(key: str, value: object) -> Any:
    """A copy of `value`, as the next leader will load it. The errors never show the value."""
    budget = Section.STATE.size_limit

    def refuse(problem: str) -> ConfigurationError:
        return ConfigurationError(f"cannot save {key!r}: {problem}")

    def check(part: object, depth: int) -> None:
        nonlocal budget
        # Count no more than the part's JSON takes. Long integers are slow to turn into digits, so
        # their length is estimated: a digit holds less than four bits.
        digits = part.bit_length() // 4 if isinstance(part, int) else 0
        budget -= len(part) + 1 if isinstance(part, str) else max(digits, 1)
        if budget < 0:
            raise too_large(Section.STATE, key)
        if depth > DEEPEST_NESTING:
            raise refuse(f"it is nested more than {DEEPEST_NESTING} deep, or holds itself")
        if isinstance(part, dict):
            for name, item in part.items():
                if not isinstance(name, str):
                    raise refuse("a dict in it has a key that is no str, and JSON would change it")
                check(name, depth)
                check(item, depth + 1)
        elif isinstance(part, list | tuple):
            for item in part:
                check(item, depth + 1)
        elif not isinstance(part, str | int | float | None):
            raise refuse(
                f"a {type(part).__name__} is not JSON: turn it into a str, number, list or dict"
            )

    check(value, 0)
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except ValueError:
        raise refuse("it holds NaN, an infinity or an endless number: save that as a str") from None


def too_large(section: Section, key: str) -> ConfigurationError:
    return ConfigurationError(
        f"cannot save {key!r}: {section.value} would exceed its {section.size_limit // 1024} KiB. "
        "Keep large data elsewhere and save its name, or remove keys that are no longer used"
    )
