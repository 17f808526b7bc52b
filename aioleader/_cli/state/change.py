"""One change that `aioleader state` makes to the saved values in one Lease."""

from collections.abc import Collection, Mapping
from typing import Any

import attrs
import click

from aioleader._cli.edit import Edit
from aioleader._core.names import quoted
from aioleader._core.record import Record
from aioleader._core.saved import Saved, Section, too_large, unreadable_message
from aioleader._core.shards.checkpoints.metadata import stamp_of, with_metadata
from aioleader._core.shards.keys import Key
from aioleader._core.shards.names import split_checkpoint_name
from aioleader._core.store import Store

OTHER_COUNTS, BY_NUMBER, BY_KEY = GROUPS = ("other-counts", "by-number", "by-key")
"""What `--clear` can remove from many Leases of a set of shards at once."""
ENTRY = {Section.STATE: "checkpoint", Section.SCHEDULES: "schedule"}


@attrs.frozen(kw_only=True)
class Change:
    """A change that replaces whole sections, then removes keys, and then sets checkpoints."""

    replaced: Mapping[Section, Mapping[str, Any]] = attrs.Factory(dict)
    removed: Mapping[Section, Collection[str]] = attrs.Factory(dict)
    checkpoints: Mapping[str, Any] = attrs.Factory(dict)
    as_of: int | None = None
    """For a shard's Lease, set this to the backend's current resource version to mark the change as
    the newest data. It then wins over what replicas have in memory, and over checkpoints that were
    saved under a different number of shards."""
    key: Key | None = None
    """For a key's Lease, the key. It is stored in the Lease, whose name has only its hash."""

    def __bool__(self) -> bool:
        return bool(self.replaced or any(self.removed.values()) or self.checkpoints)

    def describe(self, name: str) -> str:
        parts = [f"all {section.contents}" for section in self.replaced]
        for section, keys in self.removed.items():
            parts += [f"the {ENTRY[section]} {quoted(key)}" for key in keys]
        sentences = [f"Removed {' and '.join(parts)} from {name}."] if parts else []
        if self.checkpoints:
            sentences.append(f"Set {' and '.join(map(quoted, self.checkpoints))} in {name}.")
        return " ".join(sentences)

    async def write(self, store: Store, name: str, record: Record) -> Record:
        """Store the change in the Lease `name`, and return the result.

        `record` is the Lease as it was last read, or `Record()` to create it.
        """
        edit = Edit(store, name, "change", f"aioleader state {name}")
        seen = record

        def change(latest: Record) -> Record | None:
            nonlocal seen
            before, seen = seen, latest
            if edit.may_have_arrived and latest.saved != before.saved:
                # Our last write may have been stored, although its reply was lost. Writing it again
                # would undo whatever the holder has saved since.
                return None
            return self.applied(name, latest)

        if self.as_of is None and self.applied(name, record).saved == record.saved:
            return record
        if written := await edit.apply(record, change):
            return written
        if not edit.may_have_arrived:
            raise click.ClickException(f"the Lease {name} was deleted meanwhile: try again")
        if any(self._values(*each) != each[1].values for each in seen.saved.items()):
            raise edit.unsure("its reply was lost, and the Lease has changed since")
        return seen

    def applied(self, name: str, record: Record) -> Record:
        saved = {each: self._next(name, each, record) for each in Section}
        if self.checkpoints and saved[Section.STATE].size > Section.STATE.size_limit:
            raise too_large(Section.STATE, next(iter(self.checkpoints)))
        if split := split_checkpoint_name(name):
            record = attrs.evolve(record, owner_token=stamp_of(record))
            record = with_metadata(record, self.key or split[1])
        return attrs.evolve(record, saved=saved)

    def _next(self, name: str, section: Section, record: Record) -> Saved:
        """The new contents of the annotation that holds the Lease's checkpoints or schedules.

        A running replica takes a missing annotation or a lower sequence number for lost data, and
        writes back the values that it has in memory. To make the change last, we raise the number
        each time, and leave an empty annotation in place of removing it.

        If someone has just applied an old export of the Lease, our change builds on that, and is
        lost when the leader undoes the export.
        """
        saved, keys = record.saved[section], self.removed.get(section, ())
        sets = section is Section.STATE and bool(self.checkpoints)
        if not (keys or sets or section in self.replaced):
            return saved
        if saved.values is None and (keys or section not in self.replaced):
            raise click.ClickException(unreadable_message(section))
        for key in keys:
            if key not in (saved.values or {}):  # A mistyped key must not pass for a removed one.
                raise click.ClickException(
                    f"{name} has no {ENTRY[section]} {quoted(key)}, so nothing was removed: "
                    f"see 'aioleader state {name}'"
                )
        values = self._values(section, saved) or {}
        changes = [*((key, None) for key in saved.values or {} if key not in values)]
        if self.as_of is not None:
            least = max(record.version, self.as_of)
        elif saved.sequence:
            least = 0
        elif split_checkpoint_name(name):
            # A number above the owner's token would make this Lease pass for the latest, and a
            # rollback to its number of shards would go on from it without an error.
            least = stamp_of(record)
        else:
            # With no sequence number we cannot know which one the replicas remember. The Lease's
            # resource version is higher than any that they could have, so start from there.
            least = record.version
        return saved.changed([*changes, *values.items()], least_sequence=least)

    def _values(self, section: Section, saved: Saved) -> dict[str, Any] | None:
        values = self.replaced.get(section, saved.values)
        if values is None:
            return None
        kept = {key: values[key] for key in values if key not in self.removed.get(section, ())}
        return kept | dict(self.checkpoints) if section is Section.STATE else kept
