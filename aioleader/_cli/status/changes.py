"""What `aioleader status --watch` prints: each change of a state, a term or an owner."""

import time
from collections.abc import Sequence

from aioleader._cli.lease_status import LeaseState, LeaseStatus
from aioleader._cli.monitor import Update
from aioleader._cli.output import Table, bold, show_json, styled
from aioleader._cli.shard_status import MemberStatus, ShardsStatus
from aioleader._cli.status import display
from aioleader._cli.status.as_json import one_as_json
from aioleader._cli.status.selection import Selection
from aioleader._core.record import Json, Record, format_time
from aioleader._log import log


class Changes:
    """Prints a row for `aioleader status --watch` when a state, a holder or a shard's owner
    changes. `name` is the Lease or set of shards that the user asked for, or `None` for all."""

    def __init__(self, name: str | None, *, as_json: bool) -> None:
        self._name, self._as_json = name, as_json
        self._selection = Selection(name)
        # Start with wide columns, since rows that are already printed cannot be realigned later.
        widths = len(LeaseState.RELEASED), 32, len("10m10s"), 10
        self._table = Table(0, len(name) if name else 16, *widths)
        self._member_table = Table(0, len(f"{name}.seat-00"), *widths)
        self._header: Sequence[str] = ()  # The header that was printed last.
        self._ranked = False
        self._printed: dict[str, object] = {}  # Each Lease's state and term, as last printed.
        self._printed_shards: dict[str, ShardsStatus] = {}

    def show(self, updates: Sequence[Update]) -> None:
        leases, all_shards = self._selection.of(updates)
        changed = [lease for lease in leases if self._is_change(*lease)]
        if self._as_json:
            for lease in changed:
                _show_line(one_as_json(lease.name, [lease], []))
        else:
            self._ranked |= display.any_ranked(changed)
            self._show_rows([display.lease_row(lease, ranked=self._ranked) for lease in changed])
        for shards in all_shards:
            last, self._printed_shards[shards.name] = self._printed_shards.get(shards.name), shards
            if last is None or _outline(last) != _outline(shards):
                self._show_shards(shards, last)

    def _is_change(self, name: str, record: Record | None, status: LeaseStatus) -> bool:
        if record is None:
            return self._printed.pop(name, None) is not None
        term = (record.spec.holder, record.spec.acquired) if record.spec.holder else None
        last, self._printed[name] = self._printed.get(name), (status.state, term)
        return self._printed[name] != last

    def _show_shards(self, shards: ShardsStatus, last: ShardsStatus | None) -> None:
        if self._as_json:
            _show_line(one_as_json(shards.name, [], [shards]))
        elif self._name:
            self._show_rows(_member_rows(shards, last), of_members=True)
            known = {each.seat: each.failing for each in last.members} if last else {}
            display.show_failing(
                each for each in shards.members if each.failing != known.get(each.seat)
            )
            if shards.table_problem and (last is None or last.table is not shards.table):
                log.warning("%s", shards.table_problem)
        elif last is None or _summary(last) != _summary(shards):
            self._show_rows([[shards.name, "shards", _summary(shards)]])

    def _show_rows(self, rows: list[list[str]], *, of_members: bool = False) -> None:
        if not rows:
            return
        table, header = self._table, display.RANKED_HEADER if self._ranked else display.HEADER
        if of_members:
            table, header = self._member_table, display.MEMBER_HEADER
        headers = [] if header == self._header else [bold("TIME", *header)]
        clock, self._header = styled(time.strftime("%H:%M:%S"), dim=True), header
        table.show(*headers, *([clock, *row] for row in rows))


def _show_line(fields: Json) -> None:
    show_json({"time": format_time(time.time()), **fields}, one_line=True)


def _summary(shards: ShardsStatus) -> str:
    return ", ".join([shards.summary, *shards.notes])


def _outline(shards: ShardsStatus) -> object:
    """The parts of the status of a set of shards whose change `--watch` prints. A renewal alone
    changes none of them."""
    return shards.table, shards.count, shards.unowned, [*map(_member_outline, shards.members)]


def _member_outline(member: MemberStatus) -> object:
    spec = member.record.spec
    return member.seat, spec.holder, spec.acquired, member.state, member.mask, member.failing


def _member_rows(shards: ShardsStatus, last: ShardsStatus | None) -> list[list[str]]:
    before, seats = last.members if last else [], {member.seat for member in shards.members}
    unchanged = set(map(_member_outline, before))
    rows = [[each.seat, "gone", "<none>", *"--0-"] for each in before if each.seat not in seats]
    rows += [
        display.member_row(each)
        for each in shards.members
        if _member_outline(each) not in unchanged
    ]
    if shards.unowned is not None and shards.unowned != (last.unowned if last else 0):
        rows.append(display.unowned_row(shards.unowned))
    return rows
