"""What leaders save in the Lease, and its form there: `{"v":1,"seq":7,"values":{"cursor":42}}`."""

import json
from collections.abc import Iterable
from enum import StrEnum
from functools import cached_property
from typing import Any

import attrs

from aioleader._core.errors import ConfigurationError

FORMAT = 1
DEEPEST_NESTING = 32
DEEPEST_READ = 100
"""A deeper annotation counts as garbled. Python can parse some that it cannot copy or write."""


class Section(StrEnum):
    """The two annotations that hold saved data. They follow the same rules."""

    STATE = "aioleader/state"
    """The checkpoints of `Term.save`."""
    SCHEDULES = "aioleader/schedules"
    """One record for each schedule."""

    @property
    def contents(self) -> str:
        """Its name for `aioleader state --clear`."""
        return "checkpoints" if self is Section.STATE else "schedules"

    @property
    def size_limit(self) -> int:
        """In bytes. Every renewal carries them, and a Lease's annotations may take 256 KiB."""
        return 16 * 1024 if self is Section.STATE else 64 * 1024


@attrs.frozen
class Saved:
    """One section as it is stored. It stays text, so that one we cannot read is carried along."""

    text: str | None = None

    @cached_property
    def _fields(self) -> dict[str, Any] | None:
        if self.text is None:
            return {"v": FORMAT, "seq": 0, "values": {}}
        try:
            fields = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        if not isinstance(fields, dict):
            return None
        brackets = self.text.count("[") + self.text.count("{")  # With few, it cannot be deep.
        return None if brackets > DEEPEST_READ and _is_deeper(fields, DEEPEST_READ) else fields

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
        return _number(self._fields and self._fields.get("written"), "on")

    @property
    def order(self) -> tuple[int, int]:
        """A sort key. A copy that was derived from another one sorts after it."""
        return self.written_on, self.sequence

    @property
    def is_dated(self) -> bool:
        """Whether `written_on` is that of the last change. Commit 1837843 and `aioleader state`
        carry it along as they raise the sequence number, so their changes may be of any age."""
        return 0 < self.sequence == _number(self._fields and self._fields.get("written"), "seq")

    @property
    def values(self) -> dict[str, Any] | None:
        """`None` if it is garbled or of a newer format. The caller must not change the result."""
        fields = self._fields
        values = fields.get("values") if fields and fields.get("v") == FORMAT else None
        return values if isinstance(values, dict) else None

    @property
    def size(self) -> int:
        """The bytes that count towards the limit. `written` is left out, as it grows by itself."""
        counted = {key: value for key, value in (self._fields or {}).items() if key != "written"}
        return len(json.dumps(counted, separators=(",", ":")))

    @property
    def size_without_history(self) -> int:
        """What counts towards the limit on schedules. Their histories do not, since each schedule
        leaves its own out when room is short. So as many fit as did before there were any."""
        records = (each for each in (self.values or {}).values() if isinstance(each, dict))
        histories = [{"history": each["history"]} for each in records if "history" in each]
        return self.size - (len(json.dumps(histories, separators=(",", ":"))) - 2)

    def supersedes(self, own: "Saved") -> bool:
        """Whether a holder whose copy is `own` should adopt this one from the Lease (save 3).

        It adopts only a later copy. One with no `written` key was edited by an operator, and
        counts as later if its sequence number is higher.
        """
        if own.values is None or self.values is None:
            return own.values is None
        if "written" not in (self._fields or {}):
            return self.sequence > own.sequence
        # Safety rule (save 3): stale-copy-is-not-adopted
        return self.order > own.order

    def as_restored(self) -> "Saved":
        """This copy as it is to be written back to a Lease that has lost it.

        Data from commit 1837843 has no `written` key, and gets an empty one. Otherwise it would
        look like an operator's edit, and a newcomer would adopt it in place of its own saves.
        """
        fields = self._fields or {}
        if self.values is None or "written" in fields:
            return self
        return Saved(json.dumps(fields | {"written": {}}, separators=(",", ":")))

    def changed(
        self, changes: Iterable[tuple[str, object]], least_sequence: int = 0, written_on: int = 0
    ) -> "Saved":
        """A new copy with these keys set, and a higher sequence number. `None` removes a key.

        `written_on` is the version of the Lease that the write will be conditional on. If it is
        given, it is recorded, so that this copy can be ordered against others.
        """
        # Safety rule (save 1): save-keeps-other-keys
        values = dict(self.values or {})
        for key, value in changes:
            if value is None:
                values.pop(key, None)
            else:
                values[key] = value
        known = (self._fields or {}) if self.values is not None else {}
        # Safety rule (save 3): each-save-raises-sequence
        sequence = max(self.sequence + 1, least_sequence)
        fields = known | {"v": FORMAT, "seq": sequence, "values": values}
        if written_on:
            # Never lower `on`. Data that was copied from another cluster may have a higher version
            # than this cluster's, and would then look later than all of our saves.
            fields["written"] = {"on": max(written_on, self.written_on), "seq": sequence}
        return Saved(json.dumps(fields, separators=(",", ":")))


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
        budget -= 1 + (len(part) if isinstance(part, str) else 0)  # Its JSON is no shorter.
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
