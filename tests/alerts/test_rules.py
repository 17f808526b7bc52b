"""The manual's alert rules, evaluated by Prometheus's own `promtool`.

A series is written as promtool reads it: one value a minute from time 0, where "1x9" repeats a
value nine more times, "0+2x9" adds 2 each minute, and "stale" ends the series.
"""

import shutil
import subprocess

import attrs
import pytest
import yaml

from tests.support import binaries
from tests.support.manual import examples

(RULES,) = [each.code for each in examples("docs/observability.md", "yaml")]
ALERTS = [rule["alert"] for rule in yaml.safe_load(RULES)["groups"][0]["rules"]]
SCHEDULE = 'schedule="invoice"'
NEXT_RUN = "aioleader_schedule_next_run_timestamp_seconds"
RUNNING_SINCE = "aioleader_schedule_running_since_timestamp_seconds"
LAST_DURATION = "aioleader_schedule_last_duration_seconds"
PAUSED_SINCE = "aioleader_schedule_paused_since_timestamp_seconds"


def on_pods(metric, *values, labels=""):
    """One series for each pod."""
    labels = f'namespace="shop", name="billing", {labels}'.rstrip(", ")
    return [
        {"series": f'{metric}{{pod="web-{number}", {labels}}}', "values": each}
        for number, each in enumerate(values)
    ]


def of_schedule(metric, *values):
    return on_pods(metric, *values, labels=SCHEDULE)


@attrs.frozen
class Case:
    alert: str
    story: str
    series: list
    quiet_at: list
    firing_at: list = attrs.Factory(list)


CASES = [
    Case(
        "NoLeader",
        "a handover of one minute is quiet, and a longer gap is not",
        on_pods("leader_election_master_status", "1x4 0x30", "0x5 1x9 0x20"),
        quiet_at=[4, 5, 7, 16],
        firing_at=[19],
    ),
    Case(
        "NoCandidates",
        "all replicas are gone",
        on_pods("leader_election_master_status", "1x9 stale", "0x9 stale"),
        quiet_at=[9, 14],
        firing_at=[16],
    ),
    Case(
        "LeaderFlapping",
        "terms keep being lost",
        on_pods("aioleader_terms_ended_total", "0x19 1+1x9", labels='reason="deadline"'),
        quiet_at=[21],
        firing_at=[25],
    ),
    Case(
        "LeaderFlapping",
        "rollouts and resignations are quiet",
        on_pods("aioleader_terms_ended_total", "0+1x30", labels='reason="stopped"')
        + on_pods("aioleader_terms_ended_total", "0+1x30", labels='reason="resigned"'),
        quiet_at=[20],
    ),
    Case(
        "ShardsWithoutOwner",
        "one replica that is cut off is quiet, until the other knows no owner either",
        on_pods("aioleader_shards_unowned", "64x30", "0x9 3x20"),
        quiet_at=[9, 11],
        firing_at=[13],
    ),
    Case(
        "LeaderWorkOverran",
        "one overrun",
        on_pods("aioleader_overruns_total", "0x9 1x30"),
        quiet_at=[9, 30],
        firing_at=[11],
    ),
    Case(
        "JobKeepsFailing",
        "it raises twice a minute, on either replica",
        on_pods(
            "aioleader_job_failures_total",
            "0+2x10 20x60",
            "0x10 2+2x19 40x40",
            labels='job_name="a"',
        ),
        quiet_at=[10, 45],
        firing_at=[20, 30],
    ),
    Case(
        "JobKeepsFailing",
        "one burst of failures is quiet",
        on_pods("aioleader_job_failures_total", "0x4 20x40", labels='job_name="a"'),
        quiet_at=[6, 14, 21],
    ),
    *(
        Case(
            alert,
            "a short failure is quiet, and one that moves between replicas is not",
            on_pods(metric, "1x4 0x4 1x9 0x20", "0x19 1x20"),
            quiet_at=[4, 24],
            firing_at=[26],
        )
        for alert, metric in [
            ("KeysFailing", "aioleader_keys_failing"),
            ("ShardsFailing", "aioleader_shards_failing"),
            ("KeyListOutOfDate", "aioleader_keys_refresh_failing"),
        ]
    ),
    Case(
        "ScheduleOverdue",
        "the slot at minute 5 never starts",
        of_schedule(NEXT_RUN, "300x30", "300x30"),
        quiet_at=[15, 17],
        firing_at=[19],
    ),
    Case(
        "ScheduleOverdue",
        "a pause is quiet",
        of_schedule(NEXT_RUN, "300x2 0x30", "300x2 0x30"),
        quiet_at=[25],
    ),
    *(
        Case(
            alert,
            "a follower that is cut off is quiet",
            of_schedule(NEXT_RUN, "300x30", "300+60x30"),
            quiet_at=[25],
        )
        for alert in ("ScheduleOverdue", "ShardScheduleOverdue")
    ),
    Case(
        "ShardScheduleOverdue",
        "one replica is late while the others are on time or own nothing",
        of_schedule(NEXT_RUN, "300x30", "300+60x30", "0x30")
        + on_pods("aioleader_shards_owned", "1x30", "1x30", "0x30"),
        quiet_at=[15],
        firing_at=[19],
    ),
    Case(
        "ScheduledRunTooLong",
        "runs take 10 minutes, and the one from minute 5 hangs until minute 50",
        of_schedule(RUNNING_SINCE, "0x4 300x44 0x9") + of_schedule(LAST_DURATION, "600x60"),
        quiet_at=[4, 34, 51],
        firing_at=[36],
    ),
    Case(
        "ScheduledRunTooLong",
        "a quick failure does not lower the limit for the next try",
        of_schedule(RUNNING_SINCE, "0x4 300x40") + of_schedule(LAST_DURATION, "600x2 1x40"),
        quiet_at=[34],
        firing_at=[36],
    ),
    Case(
        "ScheduledRunTooLong",
        "runs that take a second get five minutes",
        of_schedule(RUNNING_SINCE, "0x4 300x40") + of_schedule(LAST_DURATION, "1x40"),
        quiet_at=[9],
        firing_at=[11],
    ),
    Case(
        "ScheduledRunTooLong",
        "the first try is quiet",
        of_schedule(RUNNING_SINCE, "0x4 300x40") + of_schedule(LAST_DURATION, "0x40"),
        quiet_at=[35],
    ),
    Case(
        "SchedulePauseForgotten",
        "a pause lasts 25 hours, through a restart of the replicas",
        of_schedule(PAUSED_SINCE, "0 60x599 stale", "_x610 60x890 0x10"),
        quiet_at=[0, 24 * 60, 25 * 60 + 5],
        firing_at=[24 * 60 + 2],
    ),
    Case(
        "ScheduleInTheFuture",
        "the last success is half an hour ahead",
        of_schedule("aioleader_schedule_last_success_timestamp_seconds", "0x4 2100x40"),
        quiet_at=[4, 30],
        firing_at=[6],
    ),
    Case(
        "ScheduleKeepsFailing",
        "three tries fail, and a later one succeeds",
        of_schedule("aioleader_schedule_consecutive_failures", *["0 1 2 3x20 0x5"] * 2),
        quiet_at=[2, 25],
        firing_at=[3, 23],
    ),
    Case(
        "ScheduledRunAbandoned",
        "one run is given up",
        of_schedule("aioleader_schedule_abandoned_runs_total", "0x9 1x30"),
        quiet_at=[9, 30],
        firing_at=[11],
    ),
]


@pytest.fixture(scope="session")
def promtool():
    debian = {"prometheus": ["promtool"]}
    return shutil.which("promtool") or binaries.from_debian("promtool", debian)[0]


def test_each_rule_has_a_case_in_which_it_fires():
    assert {case.alert for case in CASES if case.firing_at} == set(ALERTS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.alert}: {case.story}")
def test_an_alert_fires_when_it_should_and_only_then(promtool, tmp_path, case):
    query = f'count(ALERTS{{alertname="{case.alert}", alertstate="firing"}}) or vector(0)'
    expected = dict.fromkeys(case.quiet_at, 0) | dict.fromkeys(case.firing_at, 1)
    checks = [
        {
            "expr": query,
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": "{}", "value": count}],
        }
        for minute, count in expected.items()
    ]
    test = {"interval": "1m", "input_series": case.series, "promql_expr_test": checks}
    (tmp_path / "rules.yaml").write_text(RULES)
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    command = [promtool, "test", "rules", "test.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
