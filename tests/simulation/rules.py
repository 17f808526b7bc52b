"""Each rule of the protocol, the edit that takes it out, and the story that then fails."""

import inspect
import textwrap
from collections.abc import Callable
from contextlib import contextmanager
from types import CodeType

import attrs
from aioleader._core.lookout import Lookout
from aioleader._core.pacing import Pacer

from aioleader._core import record, view, writes
from aioleader._core.campaign import Campaign
from aioleader._core.record import Record, Spec
from aioleader._core.view import View
from aioleader._core.writes import Attempt, Writer
from tests.core import test_follower as follower
from tests.core import test_format as wire
from tests.core import test_holder as holder


@attrs.frozen
class Mutant:
    rule: str
    function: Callable | property
    old: str
    new: str
    story: Callable

    @contextmanager
    def applied(self):
        """Swap the function's code in this process alone. No file changes."""
        function = getattr(self.function, "fget", self.function)
        source = textwrap.dedent(inspect.getsource(function))
        if source.count(self.old) != 1:
            raise LookupError(f"{function.__qualname__} must contain {self.old!r} exactly once")
        module = compile(source.replace(self.old, self.new), f"<without {self.rule}>", "exec")
        (mutated,) = (code for code in module.co_consts if isinstance(code, CodeType))
        original, function.__code__ = function.__code__, mutated
        try:
            yield
        finally:
            function.__code__ = original


MUTANTS = [
    Mutant(
        "holder 1: a name confirms no write",
        Attempt.is_shown_by,
        "seen.spec == mine.spec\n        and (self.renews or seen.claim == mine.claim)",
        "seen.spec.holder == mine.spec.holder",
        holder.test_of_two_namesakes_that_race_only_one_leads,
    ),
    Mutant(
        "holder 1: a name frees no Lease",
        Campaign.acquire_at,
        "if self._own else",
        "if self._own or (seen := self.view.record)\n"
        " and seen.spec.holder == self._writer._claim.holder else",
        holder.test_a_restarted_process_waits_out_the_claim_under_its_own_name,
    ),
    Mutant(
        "holder 1: a conflict means read back",
        Campaign._on_reply,
        "self._read_back = not reads",
        "pass",
        holder.test_a_renewal_whose_reply_was_lost_counts_once_it_is_read_back,
    ),
    Mutant(
        "holder 1: a conflict is no loss",
        Campaign._on_reply,
        "self._read_back = not reads",
        "self._read_back = not reads; reads or self._become_ousted(LossReason.OVERWRITTEN)",
        holder.test_a_renewal_whose_reply_was_lost_counts_once_it_is_read_back,
    ),
    Mutant(
        "holder 1: a superseded write starts no term",
        Campaign._on_reply,
        "if not awaited:",
        "if record and record.claim and not (reads or news or self._first):\n"
        "        self._become_leader(Attempt(record, now, now + 1, now + 2), version)\n"
        "    if not awaited:",
        holder.test_a_takeover_that_was_seen_superseded_starts_no_term,
    ),
    Mutant(
        "holder 1: a late takeover starts no term",
        Campaign._begin_if_wanted,
        "now + self._timing.patience < write.deadline",
        "True",
        holder.test_a_takeover_confirmed_too_late_is_written_again,
    ),
    Mutant(
        "holder 1: a slow link makes way",
        Campaign._begin_if_wanted,
        "self._late_starts > 1",
        "False",
        holder.test_a_link_too_slow_to_lead_on_makes_way,
    ),
    Mutant(
        "holder 2: time counts from the send",
        Campaign._confirm,
        "self._deadline = write.deadline",
        "self._deadline = write.deadline + self._now.time - write.sent",
        holder.test_a_slow_reply_buys_no_time,
    ),
    Mutant(
        "holder 2: a late confirmation revives nothing",
        Campaign.step,
        ">= self._deadline",
        ">= self._deadline and not isinstance(event, m.Answered | m.Watched)",
        holder.test_a_confirmation_after_the_deadline_revives_nothing,
    ),
    Mutant(
        "holder 2: the same second moves no expiry",
        Writer._attempt,
        "expiry = own.expiry",
        "pass",
        holder.test_a_renewal_that_client_go_cannot_see_moves_no_expiry,
    ),
    Mutant(
        "holder 2: stamps keep pace",
        writes._wall,
        "if own else",
        "if False else",
        holder.test_stamps_go_on_rising_when_the_wall_clock_steps_back,
    ),
    Mutant(
        "holder 3: the deadline ends a term",
        Campaign.step,
        "now.time >= self._deadline",
        "False",
        holder.test_a_holder_that_is_cut_off_stops_five_seconds_before_its_successor_starts,
    ),
    Mutant(
        "holder 3: a deletion ends a term",
        Campaign._see,
        "elif self._own and not",
        "elif self._own and same_lease and not",
        holder.test_a_deletion_ends_the_term_at_once,
    ),
    Mutant(
        "holder 3: another's spec ends a term",
        Campaign._see,
        " and same_lease.spec == self._own.record.spec",
        "",
        holder.test_another_writers_spec_ends_the_term_at_once,
    ),
    Mutant(
        "holder 3: metadata ends no term",
        Campaign._see,
        "same_lease.spec == self._own.record.spec",
        "False",
        holder.test_a_change_of_metadata_costs_no_term,
    ),
    Mutant(
        "holder 3: a renewal is known by its spec",
        Attempt.is_shown_by,
        "self.renews or ",
        "",
        holder.test_a_renewal_is_recognised_without_its_annotation,
    ),
    Mutant(
        "holder 3: metadata is kept",
        record._encode_annotations,
        "dict(found)",
        "{}",
        wire.test_a_write_keeps_the_format_its_condition_and_all_that_is_not_ours,
    ),
    Mutant(
        "holder 4: a renewal is one request",
        Campaign._set_pending,
        "write, False",
        "write, True",
        holder.test_a_calm_minute_costs_the_holder_thirty_writes_and_the_follower_nothing,
    ),
    Mutant(
        "holder 4: another request joins",
        Pacer.send,
        "now + self._patience",
        "now + self._timing.renew_deadline",
        holder.test_dead_connections_cost_no_term,
    ),
    Mutant(
        "holder 4: on a fresh connection",
        Pacer.send,
        "return joins",
        "return False",
        holder.test_dead_connections_cost_no_term,
    ),
    Mutant(
        "holder 4: failures back off",
        Pacer.pause,
        "now + min(",
        "now + min(0.001, ",
        holder.test_failures_are_retried_with_back_off_and_within_the_deadline,
    ),
    Mutant(
        "holder 5: no release while work cleans up",
        Campaign._become_stepping_down,
        "Role.STEPPING_DOWN",
        "Role.FOLLOWER",
        holder.test_a_stop_renews_through_a_long_cleanup_and_then_releases,
    ),
    Mutant(
        "holder 5: no release while ousted work runs",
        Campaign._next_write,
        "self.role is Role.FOLLOWER",
        "not self.holding",
        holder.test_an_ousted_holder_releases_only_when_its_work_has_ended,
    ),
    Mutant(
        "holder 5: renewals go on during cleanup",
        Campaign._become_stepping_down,
        " + self._timing.shutdown_grace",
        "",
        holder.test_a_stop_renews_through_a_long_cleanup_and_then_releases,
    ),
    Mutant(
        "holder 5: for at most the grace",
        Campaign._become_stepping_down,
        "self._timing.shutdown_grace",
        "inf",
        holder.test_a_cleanup_beyond_the_grace_loses_the_term,
    ),
    Mutant(
        "holder 6: a write is conditional",
        record.encode,
        "record.version or 1",
        "1",
        wire.test_a_write_keeps_the_format_its_condition_and_all_that_is_not_ours,
    ),
    Mutant(
        "holder 6: a stop settles a renewal in flight",
        Campaign._done_leaving,
        "self.settled or",
        "self.settled or (self._pending and self._pending.renews) or",
        holder.test_a_stop_between_a_renewals_commit_and_its_reply_still_releases,
    ),
    Mutant(
        "holder 6: a stop settles a takeover in flight",
        Campaign.settled,
        " and not self._pending",
        "",
        holder.test_a_stop_takes_back_a_takeover_in_flight,
    ),
    Mutant(
        "holder 6: a release is bounded",
        Campaign._done_leaving,
        "now + (",
        "inf + (",
        holder.test_a_stop_does_not_wait_for_a_store_that_is_gone,
    ),
    Mutant(
        "holder 6: no release of another's claim",
        Campaign._next_write,
        "self._left_behind()",
        "self._first and record.spec.holder",
        holder.test_a_woken_holder_leaves_its_successors_claim_alone,
    ),
    Mutant(
        "holder 7: no new term while work runs",
        Campaign._write_at,
        "self.role is Role.OUSTED or ",
        "",
        holder.test_after_an_outage_the_next_term_starts_just_when_the_work_has_ended,
    ),
    Mutant(
        "holder 7: its own idle claim costs no wait",
        Campaign.acquire_at,
        "-inf if self._own else ",
        "",
        holder.test_after_an_outage_the_next_term_starts_just_when_the_work_has_ended,
    ),
    Mutant(
        "follower 1: it watches",
        Campaign._on_watched,
        "self.view.is_news(version)",
        "False",
        follower.test_a_watching_follower_takes_over_within_a_few_round_trips,
    ),
    Mutant(
        "follower 1: it polls without a watch",
        Lookout.read_at,
        "not self._live",
        "False",
        follower.test_without_the_right_to_watch_it_polls,
    ),
    Mutant(
        "follower 1: silence prompts a read",
        Lookout.read_at,
        "if held and",
        "if False and",
        follower.test_a_silent_watch_is_replaced_before_the_holder_seems_dead,
    ),
    Mutant(
        "follower 1: a silent watch is replaced",
        Lookout.expect_event,
        "if self._live",
        "if False",
        follower.test_a_silent_watch_is_replaced_before_the_holder_seems_dead,
    ),
    Mutant(
        "follower 2: old news is ignored",
        View.is_news,
        "version > self._version",
        "version != self._version",
        follower.test_a_late_event_is_ignored,
    ),
    Mutant(
        "follower 2: a later read wins",
        View.is_news,
        "asked_after == self.sightings",
        "(not version and asked_after == self.sightings)",
        follower.test_after_a_restore_the_lower_version_wins_and_costs_a_full_wait,
    ),
    Mutant(
        "follower 3: an annotation holds the Lease",
        Record.is_held,
        " or self.claim is not None",
        "",
        follower.test_the_annotation_alone_holds_off_a_newcomer_for_the_holders_duration,
    ),
    Mutant(
        "follower 3: the first sight starts a wait",
        View._judge,
        "if record.is_held",
        "if False",
        follower.test_a_follower_with_a_short_duration_never_ousts_a_holder_with_a_long_one,
    ),
    Mutant(
        "follower 3: each change restarts it",
        View._judge,
        "(record.spec, record.claim) != (last.spec, last.claim)",
        "record.spec.holder != last.spec.holder",
        follower.test_clocks_hours_apart_change_nothing,
    ),
    Mutant(
        "follower 3: a wait never shrinks",
        View._wait_for,
        "max(self._free_at, ",
        "(",
        follower.test_a_shorter_claim_does_not_cut_a_wait_short,
    ),
    Mutant(
        "follower 3: the holder's duration, not its own",
        View._wait_for,
        "record.longest_duration(unknown=self.duration)",
        "self._own_duration",
        follower.test_a_follower_with_a_short_duration_never_ousts_a_holder_with_a_long_one,
    ),
    Mutant(
        "follower 3: the annotation's duration counts",
        Record.longest_duration,
        "self.claim is None",
        "True",
        follower.test_the_annotation_alone_holds_off_a_newcomer_for_the_holders_duration,
    ),
    Mutant(
        "follower 3: the spec's duration counts",
        Record.longest_duration,
        "self.spec.duration or 0",
        "0",
        follower.test_a_go_holders_duration_counts_over_the_annotation_that_it_carries,
    ),
    Mutant(
        "follower 3: a deletion starts a wait",
        View.see,
        "self.replaced or (record is None and version)",
        "self.replaced and record",
        follower.test_a_deletion_costs_the_last_holders_duration,
    ),
    Mutant(
        "follower 3: even as the first sight",
        View.see,
        " or (record is None and version)",
        "",
        follower.test_a_deletion_counts_even_as_the_first_sight,
    ),
    Mutant(
        "follower 3: with the last holder's duration",
        View._bar,
        "self.duration",
        "self._own_duration",
        follower.test_a_deletion_costs_the_last_holders_duration,
    ),
    Mutant(
        "follower 3: a new uid starts a wait",
        View.see,
        " or record.uid != last.uid",
        "",
        follower.test_a_new_uid_counts_as_a_deletion,
    ),
    Mutant(
        "follower 3: a lower version starts a wait",
        View.see,
        " or record.version < last.version",
        "",
        follower.test_after_a_restore_the_lower_version_wins_and_costs_a_full_wait,
    ),
    Mutant(
        "follower 3: also after a deletion",
        View.see,
        "last is None and went_back",
        "False",
        follower.test_a_restore_that_follows_a_deletion_starts_a_wait_too,
    ),
    Mutant(
        "follower 3: an emptying starts a wait",
        view._stated_wait,
        " if record.is_held else 0",
        "",
        follower.test_a_cleared_go_holder_is_waited_out_whoever_releases,
    ),
    Mutant(
        "follower 3: a shortening starts a wait",
        view._wipes,
        "return _stated_wait(record) <",
        "return not record.is_held and 0 <",
        follower.test_a_claim_wiped_in_two_steps_is_waited_out_too,
    ),
    Mutant(
        "follower 3: a wipe leaves the last holder's duration",
        View._judge,
        "self._bar(now)",
        "self._bar(now); self._wait_for(record, now)",
        follower.test_a_shortening_by_hand_is_not_taken_for_the_holders_duration,
    ),
    Mutant(
        "follower 3: a new term wipes nothing",
        view._wipes,
        "return False",
        "pass",
        follower.test_a_shorter_claim_after_an_expiry_delays_no_later_handover,
    ),
    Mutant(
        "follower 4: a release has an empty holder",
        Spec.released,
        'self.holder == ""',
        "not self.holder",
        follower.test_an_absent_holder_is_no_release,
    ),
    Mutant(
        "follower 4: a release has duration 1",
        Spec.released,
        " and self.duration == 1",
        "",
        follower.test_a_cleared_go_holder_is_waited_out_whoever_releases,
    ),
    Mutant(
        "follower 4: a release has no annotation",
        Record.is_release,
        " and self.claim is None",
        "",
        follower.test_a_blind_release_frees_nothing_until_the_holder_completes_it,
    ),
    Mutant(
        "follower 4: a release frees at once",
        View._judge,
        "self._free_at = -inf",
        "pass",
        follower.test_client_gos_own_release_frees_the_lease_at_once,
    ),
    Mutant(
        "follower 4: but lifts no wait for a wiped claim",
        View._judge,
        "self._free_at = -inf",
        "self._free_at = self._barrier = -inf",
        follower.test_an_emptying_costs_the_last_holders_duration_whoever_releases,
    ),
    Mutant(
        "follower 4: the ousted complete a release",
        Campaign._left_behind,
        "if not record or",
        "if True or",
        follower.test_a_blind_release_frees_nothing_until_the_holder_completes_it,
    ),
    Mutant(
        "follower 4: only on their own annotation",
        Campaign._left_behind,
        " or not self.shows_own_claim",
        " or not record.claim",
        follower.test_a_blind_release_is_not_completed_by_an_earlier_holder,
    ),
    Mutant(
        "follower 4: and not over a Go holder",
        Campaign._left_behind,
        "record.spec.released",
        "True",
        follower.test_an_old_annotation_gives_no_right_to_release_a_go_holder,
    ),
    Mutant(
        "follower 5: no takeover before free_at",
        View._wait_for,
        "now + self._held_for",
        "now + self._held_for - 0.5",
        follower.test_clocks_hours_apart_change_nothing,
    ),
    Mutant(
        "follower 5: a takeover at free_at",
        View._wait_for,
        "now + self._held_for",
        "now + 3 * self._held_for",
        follower.test_clocks_hours_apart_change_nothing,
    ),
    Mutant(
        "follower 5: on the version decided on",
        Campaign._see,
        "self._set_pending(None)",
        "self._set_pending(None if self._own or self._stopping else\n"
        " self._writer.acquire(record, None, self._now))",
        follower.test_a_takeover_decided_on_a_free_lease_conflicts_with_whoever_was_faster,
    ),
    Mutant(
        "the token is the version",
        Campaign._confirm,
        "token=version",
        "token=write.record.spec.transitions + 1",
        holder.test_a_hundred_renewals_and_a_handover_are_one_transition,
    ),
    Mutant(
        "resign: only the term that is named",
        Campaign._see,
        "record.resign == claim.term",
        "record.resign",
        holder.test_the_resign_annotation_ends_the_term_that_it_names_and_no_other,
    ),
    Mutant(
        "resign: the holder stands back",
        Campaign._become_follower,
        "now + rest",
        "now",
        holder.test_a_lone_holder_that_resigns_stands_back_for_one_duration,
    ),
    Mutant(
        "a failed job backs off",
        Campaign._become_follower,
        "self._failed_terms += 1",
        "self._failed_terms = 1",
        holder.test_a_job_that_keeps_failing_backs_off,
    ),
]
