"""Each rule of the protocol, the edit that takes it out, and the story that then fails."""

import inspect
import textwrap
from collections.abc import Callable
from contextlib import contextmanager
from types import CodeType

import attrs

from aioleader._core import record, view, writes
from aioleader._core.campaign import Campaign
from aioleader._core.departure import Departure
from aioleader._core.record import Record, Spec
from aioleader._core.requests import RetrySchedule, WatchHealth
from aioleader._core.runner import Runner
from aioleader._core.takeover import Takeover
from aioleader._core.view import View, Waits
from aioleader._core.writes import OwnWrite, OwnWrites, Writer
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
    safety: bool = False
    """Whether two can work at once without the rule, or a token can fall."""
    beyond_the_search: str = ""
    """Why no history can show that, so that only the story does."""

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


MUTANTS = [
    Mutant(
        "holder 1: a name confirms no write",
        OwnWrite.is_shown_by,
        "    if self.purpose is Purpose.RELEASE or",
        "    if self.record.spec.holder and seen.spec.holder == self.record.spec.holder:\n"
        "        return True\n"
        "    if self.purpose is Purpose.RELEASE or",
        holder.test_of_two_namesakes_that_race_only_one_leads,
        safety=True,
    ),
    Mutant(
        "holder 1: a name frees no Lease",
        Campaign.acquire_at,
        "bool(self._writes.standing)",
        "self._writes.standing or (seen := self.view.record)\n"
        " and seen.spec.holder == self._writes.writer._claim.holder",
        holder.test_a_restarted_process_waits_out_the_claim_under_its_own_name,
        safety=True,
    ),
    Mutant(
        "holder 1: a conflict means read back",
        Campaign._on_reply,
        "self._writes.needs_read = True",
        "pass",
        holder.test_a_renewal_whose_reply_was_lost_counts_once_it_is_read_back,
    ),
    Mutant(
        "holder 1: a conflict is no loss",
        Campaign._on_reply,
        "self._writes.needs_read = True",
        "self._writes.needs_read = True; self._become_ousted(LossReason.OVERWRITTEN)",
        holder.test_a_renewal_whose_reply_was_lost_counts_once_it_is_read_back,
    ),
    Mutant(
        "holder 1: a superseded write starts no term",
        Campaign._see_reply,
        "    if news:\n",
        "    if not news and record and request.purpose is Purpose.ACQUIRE and"
        " isinstance(request, m.Write) and not self._writes.last_acquisition:\n"
        "        self._become_leader(OwnWrite(request.purpose, record, now, now + 1, now +"
        " 2), record)\n"
        "    if news:\n",
        holder.test_a_takeover_that_was_seen_superseded_starts_no_term,
        safety=True,
    ),
    Mutant(
        "holder 1: a late takeover starts no term",
        Campaign._on_confirmed,
        "self._now.time < self._latest_start(write)",
        "True",
        holder.test_a_takeover_confirmed_too_late_is_written_again,
        safety=True,
    ),
    Mutant(
        "holder 1: a slow link makes way",
        Takeover.on_late_start,
        "self._late_starts > 1",
        "False",
        holder.test_a_link_too_slow_to_lead_on_makes_way,
    ),
    Mutant(
        "holder 2: time counts from the send",
        Campaign._on_confirmed,
        "deadline = write.deadline",
        "deadline = write.deadline + self._now.time - write.sent",
        holder.test_a_slow_reply_buys_no_time,
        safety=True,
    ),
    Mutant(
        "holder 2: a late confirmation revives nothing",
        Campaign.step,
        ">= self._term.deadline",
        ">= self._term.deadline and not isinstance(event, m.Answered | m.Watched)",
        holder.test_a_confirmation_after_the_deadline_revives_nothing,
        safety=True,
    ),
    Mutant(
        "holder 2: nor does one that a thread found late",
        Runner.step,
        "self._terms.seen_lapsed",
        "False",
        holder.test_a_term_that_a_thread_found_run_out_stays_over,
        safety=True,
    ),
    Mutant(
        "holder 2: the same second moves no expiry",
        Writer._timed,
        "expiry = own.expiry",
        "pass",
        holder.test_a_renewal_that_client_go_cannot_see_moves_no_expiry,
        safety=True,
    ),
    Mutant(
        "holder 2: stamps keep pace",
        writes._wall,
        "if own is None:",
        "if True:",
        holder.test_stamps_go_on_rising_when_the_wall_clock_steps_back,
        safety=True,
    ),
    Mutant(
        "holder 3: the deadline ends a term",
        Campaign.step,
        "now.time >= self._term.deadline",
        "False",
        holder.test_a_holder_that_is_cut_off_stops_five_seconds_before_its_successor_starts,
        safety=True,
    ),
    Mutant(
        "holder 3: a deletion ends a term",
        OwnWrites.see,
        "if self.standing and not",
        "if self.standing and record and not",
        holder.test_a_deletion_ends_the_term_at_once,
        safety=True,
    ),
    Mutant(
        "holder 3: another's spec ends a term",
        OwnWrites.see,
        " and record.spec.is_same_write(self.standing.record.spec)",
        "",
        holder.test_another_writers_spec_ends_the_term_at_once,
        safety=True,
    ),
    Mutant(
        "holder 3: metadata ends no term",
        OwnWrites.see,
        "record.spec.is_same_write(self.standing.record.spec)",
        "False",
        holder.test_a_change_of_metadata_costs_no_term,
    ),
    Mutant(
        "holder 3: nor does the count of transitions",
        Spec.is_same_write,
        "return mine ==",
        "return self == other and mine ==",
        holder.test_a_reset_count_of_transitions_costs_no_term,
    ),
    Mutant(
        "holder 3: a renewal is known by its spec",
        OwnWrite.is_shown_by,
        "self.purpose is Purpose.RENEW or ",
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
        "holder 3: so are unknown keys in our annotations",
        record._annotation,
        '_term(old) == fields["term"]',
        "False",
        wire.test_keys_from_a_later_release_are_kept_for_as_long_as_their_term,
    ),
    Mutant(
        "holder 3: but not into the next term",
        record._annotation,
        '_term(old) == fields["term"]',
        "True",
        wire.test_keys_from_a_later_release_are_kept_for_as_long_as_their_term,
    ),
    Mutant(
        "holder 4: a renewal is one request",
        OwnWrites.send,
        "write, False",
        "write, True",
        holder.test_a_calm_minute_costs_the_holder_thirty_writes_and_the_follower_nothing,
    ),
    Mutant(
        "holder 4: another request joins",
        RetrySchedule.send,
        "now + self._hedge_delay",
        "now + self._timing.renew_deadline",
        holder.test_dead_connections_cost_no_term,
    ),
    Mutant(
        "holder 4: on a fresh connection",
        RetrySchedule.send,
        "return joins",
        "return False",
        holder.test_dead_connections_cost_no_term,
    ),
    Mutant(
        "holder 4: failures back off",
        RetrySchedule.back_off,
        "now + min(",
        "now + min(0.001, ",
        holder.test_failures_are_retried_with_back_off_and_within_the_deadline,
    ),
    Mutant(
        "holder 4: no copy of what waits in its own queue",
        RetrySchedule.due_at,
        "inf if self.queue.request else ",
        "",
        holder.test_a_renewal_that_waits_in_its_own_queue_is_not_sent_twice,
    ),
    Mutant(
        "holder 4: copies resume after the queue",
        RetrySchedule.on_queued,
        "self.queue.set(None, now)",
        "pass",
        holder.test_a_renewal_is_sent_again_if_it_goes_unanswered_after_the_queue,
    ),
    Mutant(
        "holder 5: no release while work cleans up",
        Campaign._become_stepping_down,
        "Role.STEPPING_DOWN",
        "Role.FOLLOWER",
        holder.test_a_stop_renews_through_a_long_cleanup_and_then_releases,
        safety=True,
    ),
    Mutant(
        "holder 5: no release while ousted work runs",
        Campaign._next_write,
        "self.role is Role.FOLLOWER",
        "not self.holding",
        holder.test_an_ousted_holder_releases_only_when_its_work_has_ended,
        safety=True,
    ),
    Mutant(
        "holder 5: the runner waits for the work",
        Runner.step,
        " and not self._terms.work_runs",
        "",
        holder.test_a_stop_renews_through_a_long_cleanup_and_then_releases,
        safety=True,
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
        safety=True,
        beyond_the_search="The simulated store takes records, and never their form on the wire.",
    ),
    Mutant(
        "holder 6: a stop settles a renewal in flight",
        Campaign._has_departed,
        "self.settled or",
        "self.settled or getattr(self._writes.pending, 'purpose', 0) is Purpose.RENEW or",
        holder.test_a_stop_between_a_renewals_commit_and_its_reply_still_releases,
    ),
    Mutant(
        "holder 6: a stop settles a takeover in flight",
        Campaign.settled,
        " and not self._writes.pending",
        "",
        holder.test_a_stop_takes_back_a_takeover_in_flight,
    ),
    Mutant(
        "holder 6: a release is bounded",
        Departure.give_up_at,
        "min(due, self._latest)",
        "inf",
        holder.test_a_stop_does_not_wait_for_a_store_that_is_gone,
    ),
    Mutant(
        "holder 6: but not given up in its own queue",
        Departure.give_up_at,
        "inf if self._queue.request else self._due_less_queue + self._queue.total(now)",
        "self._due_less_queue",
        holder.test_a_release_gets_out_however_long_it_waits_in_its_own_queue,
    ),
    Mutant(
        "holder 6: whose time does not count",
        Departure.give_up_at,
        " + self._queue.total(now)",
        "",
        holder.test_time_in_its_own_queue_is_not_taken_from_a_release,
    ),
    Mutant(
        "holder 6: for at most one duration",
        Departure.give_up_at,
        "min(due, self._latest)",
        "due",
        holder.test_a_queue_that_never_moves_holds_up_a_stop_for_one_duration,
    ),
    Mutant(
        "holder 6: a slow server gets longer",
        Departure.start,
        "2 * round_trip",
        "0",
        holder.test_a_slow_server_gets_the_time_to_confirm_a_renewal_and_a_release,
    ),
    Mutant(
        "holder 6: no release of another's claim",
        OwnWrites.may_release,
        "if self.standing:",
        "if self.standing or (self.last_acquisition and record and record.spec.holder):",
        holder.test_a_woken_holder_leaves_its_successors_claim_alone,
        safety=True,
    ),
    Mutant(
        "holder 7: no new term while work runs",
        Campaign._write_at,
        "self.role is Role.OUSTED or ",
        "",
        holder.test_after_an_outage_the_next_term_starts_just_when_the_work_has_ended,
        safety=True,
    ),
    Mutant(
        "holder 7: its own idle claim costs no wait",
        Takeover.due_at,
        "self._view.wipe_ends_at if own_claim_stands else ",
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
        WatchHealth.read_at,
        "not self._live",
        "False",
        follower.test_without_the_right_to_watch_it_polls,
    ),
    Mutant(
        "follower 1: silence prompts a read",
        WatchHealth.read_at,
        "if held and",
        "if False and",
        follower.test_a_silent_watch_is_replaced_before_the_holder_seems_dead,
    ),
    Mutant(
        "follower 1: a silent watch is replaced",
        WatchHealth.expect_event,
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
        safety=True,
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
        safety=True,
    ),
    Mutant(
        "follower 3: the first sight starts a wait",
        View._wait_as_needed,
        "elif record.is_held or",
        "elif (last and record.is_held) or",
        follower.test_a_follower_with_a_short_duration_never_ousts_a_holder_with_a_long_one,
        safety=True,
    ),
    Mutant(
        "follower 3: each change restarts it",
        View._wait_as_needed,
        "_claim_in(record) == _claim_in(last)",
        "record.spec.holder == last.spec.holder",
        follower.test_clocks_hours_apart_change_nothing,
        safety=True,
    ),
    Mutant(
        "follower 3: also one that leaves it empty",
        View._wait_as_needed,
        " or (last and not record.spec.is_same_write(last.spec))",
        "",
        follower.test_a_claim_that_was_missed_and_then_cleared_is_waited_out,
        safety=True,
    ),
    Mutant(
        "follower 3: a wait never shrinks",
        Waits.add_for_claim,
        "if end > now",
        "if False",
        follower.test_a_shorter_claim_does_not_cut_a_wait_short,
        safety=True,
    ),
    Mutant(
        "follower 3: not even by a wipe and a release",
        Waits.add_for_wipe,
        ", *self._for_claims.values()",
        "",
        follower.test_a_wipe_keeps_the_wait_for_an_earlier_and_longer_claim,
        safety=True,
    ),
    Mutant(
        "follower 3: the holder's duration, not its own",
        View._wait_for_holder,
        "record.longest_duration(unknown=self.duration)",
        "self._own_duration",
        follower.test_a_follower_with_a_short_duration_never_ousts_a_holder_with_a_long_one,
        safety=True,
    ),
    Mutant(
        "follower 3: the annotation's duration counts",
        Record.longest_duration,
        "self.claim is None",
        "True",
        follower.test_the_annotation_alone_holds_off_a_newcomer_for_the_holders_duration,
        safety=True,
    ),
    Mutant(
        "follower 3: the spec's duration counts",
        Record.longest_duration,
        "self.spec.duration or 0",
        "0",
        follower.test_a_go_holders_duration_counts_over_the_annotation_that_it_carries,
        safety=True,
    ),
    Mutant(
        "follower 3: a deletion starts a wait",
        View.see,
        "replaced or (record is None and version)",
        "(replaced and record)",
        follower.test_a_deletion_costs_the_last_holders_duration,
        safety=True,
    ),
    Mutant(
        "follower 3: even as the first sight",
        View.see,
        " or (record is None and version)",
        "",
        follower.test_a_deletion_counts_even_as_the_first_sight,
        safety=True,
    ),
    Mutant(
        "follower 3: with the last holder's duration",
        View.see,
        "add_for_wipe(now, self.duration)",
        "add_for_wipe(now, self._own_duration)",
        follower.test_a_deletion_costs_the_last_holders_duration,
        safety=True,
    ),
    Mutant(
        "follower 3: a new uid starts a wait",
        View.see,
        " or record.uid != last.uid",
        "",
        follower.test_a_new_uid_counts_as_a_deletion,
        safety=True,
    ),
    Mutant(
        "follower 3: a lower version starts a wait",
        View.see,
        " or record.version < last.version",
        "",
        follower.test_after_a_restore_the_lower_version_wins_and_costs_a_full_wait,
        safety=True,
    ),
    Mutant(
        "follower 3: also after a deletion",
        View.see,
        "last is None and went_back",
        "False",
        follower.test_a_restore_that_follows_a_deletion_starts_a_wait_too,
        safety=True,
    ),
    Mutant(
        "follower 3: an emptying starts a wait",
        view._stated_wait,
        " if record.is_held else 0",
        "",
        follower.test_a_cleared_go_holder_is_waited_out_whoever_releases,
        safety=True,
    ),
    Mutant(
        "follower 3: a shortening starts a wait",
        View._wipes,
        "return _stated_wait(record) <",
        "return not record.is_held and 0 <",
        follower.test_a_claim_wiped_in_two_steps_is_waited_out_too,
        safety=True,
    ),
    Mutant(
        "follower 3: a wipe leaves the last holder's duration",
        View._wait_as_needed,
        "    elif record.is_held or",
        "        self._wait_for_holder(record, last, now)\n    elif record.is_held or",
        follower.test_a_shortening_by_hand_is_not_taken_for_the_holders_duration,
        safety=True,
    ),
    Mutant(
        "follower 3: a new term wipes nothing",
        View._wipes,
        "return False",
        "pass",
        follower.test_a_shorter_claim_after_an_expiry_delays_no_later_handover,
    ),
    Mutant(
        "follower 3: a hand's longer duration counts while it stands",
        View._wait_for_holder,
        "self._waits.for_edit = now + duration",
        "pass",
        follower.test_a_mistyped_duration_counts_only_until_it_is_put_back,
    ),
    Mutant(
        "follower 3: and not once it is put back",
        View._wait_as_needed,
        "self._waits.for_edit = -inf",
        "pass",
        follower.test_a_mistyped_duration_counts_only_until_it_is_put_back,
    ),
    Mutant(
        "follower 3: or deleted",
        View.see,
        "self._waits.for_edit = -inf",
        "pass",
        follower.test_a_mistyped_duration_counts_only_until_the_lease_is_deleted,
    ),
    Mutant(
        "follower 3: it is known by its old time",
        View._credible_duration,
        "not _is_new_write(record, last)",
        "False",
        follower.test_a_mistyped_duration_on_a_go_holder_counts_only_until_it_is_put_back,
    ),
    Mutant(
        "follower 3: or by the annotation",
        View._credible_duration,
        "if claim and",
        "if False and",
        follower.test_a_process_that_starts_on_a_mistyped_duration_believes_the_annotation,
    ),
    Mutant(
        "follower 3: a holder's longer duration is no hand's",
        View._credible_duration,
        " and not _is_new_write(record, last)",
        "",
        follower.test_a_long_go_holder_is_waited_for_after_a_deletion,
        safety=True,
    ),
    Mutant(
        "follower 3: nor is its annotation's",
        View._credible_duration,
        "max(usual, claim.duration)",
        "usual",
        follower.test_a_deletion_costs_the_last_holders_duration,
        safety=True,
    ),
    Mutant(
        "follower 4: a release has an empty holder",
        Spec.released,
        'self.holder == ""',
        "not self.holder",
        follower.test_an_absent_holder_is_no_release,
        safety=True,
    ),
    Mutant(
        "follower 4: a release has duration 1",
        Spec.released,
        " and self.duration == 1",
        "",
        follower.test_a_cleared_go_holder_is_waited_out_whoever_releases,
        safety=True,
    ),
    Mutant(
        "follower 4: a release has no annotation",
        Record.is_release,
        " and self.claim is None",
        "",
        follower.test_a_blind_release_frees_nothing_until_the_holder_completes_it,
        safety=True,
    ),
    Mutant(
        "follower 4: a release frees at once",
        Waits.end_by_release,
        "self._for_claims = {}",
        "pass",
        follower.test_client_gos_own_release_frees_the_lease_at_once,
    ),
    Mutant(
        "follower 4: but lifts no wait for a wiped claim",
        Waits.end_by_release,
        "self._for_claims = {}",
        "self._for_claims, self.for_wipe = {}, -inf",
        follower.test_an_emptying_costs_the_last_holders_duration_whoever_releases,
        safety=True,
    ),
    Mutant(
        "follower 4: the ousted complete a release",
        OwnWrites.may_release,
        "if not record or",
        "if True or",
        follower.test_a_blind_release_frees_nothing_until_the_holder_completes_it,
    ),
    Mutant(
        "follower 4: only on their own annotation",
        OwnWrites.may_release,
        "self.writer.wrote(record.claim)",
        "record.claim",
        follower.test_a_blind_release_is_not_completed_by_an_earlier_holder,
        safety=True,
    ),
    Mutant(
        "follower 4: and not over a Go holder",
        OwnWrites.may_release,
        "record.spec.released",
        "True",
        follower.test_an_old_annotation_gives_no_right_to_release_a_go_holder,
        safety=True,
    ),
    Mutant(
        "follower 5: no takeover before free_at",
        Waits.add_for_claim,
        "now + duration",
        "now + duration - 0.5",
        follower.test_clocks_hours_apart_change_nothing,
        safety=True,
    ),
    Mutant(
        "follower 5: a takeover at free_at",
        Waits.add_for_claim,
        "now + duration",
        "now + 3 * duration",
        follower.test_clocks_hours_apart_change_nothing,
    ),
    Mutant(
        "follower 5: on the version decided on",
        OwnWrites.see,
        "        self.pending = None\n",
        "        self.pending = None\n"
        "        if pending.purpose is Purpose.ACQUIRE and record:\n"
        "            self.pending = self.writer.acquire(record, None, Instant(now,"
        " pending.wall + 1))\n",
        follower.test_a_takeover_decided_on_a_free_lease_conflicts_with_whoever_was_faster,
        safety=True,
    ),
    Mutant(
        "the token is the version",
        Campaign._become_leader,
        "= record.version,",
        "= record.spec.transitions + 1,",
        holder.test_a_hundred_renewals_and_a_handover_are_one_transition,
        safety=True,
    ),
    Mutant(
        "resign: only the term that is named",
        Campaign._see,
        "record.resign == writes.standing.record.term",
        "record.resign",
        holder.test_the_resign_annotation_ends_the_term_that_it_names_and_no_other,
    ),
    Mutant(
        "resign: the holder stands back",
        Takeover.on_term_ended,
        "now + self._period\n",
        "now\n",
        holder.test_a_lone_holder_that_resigns_stands_back_for_one_duration,
    ),
    Mutant(
        "resign: so does a candidate that is told to",
        Campaign.step,
        "now.time + seconds",
        "now.time",
        holder.test_a_candidate_that_is_told_to_stand_back_leaves_a_free_lease_alone,
    ),
    Mutant(
        "resign: until someone else leads",
        Takeover.on_other_claim,
        "self.stand_back_until = -inf",
        "pass",
        holder.test_standing_back_ends_once_someone_else_has_led,
    ),
    Mutant(
        "a failed job backs off",
        Takeover.on_term_ended,
        "self._failed_terms += 1",
        "self._failed_terms = 1",
        holder.test_a_job_that_keeps_failing_backs_off,
    ),
]
