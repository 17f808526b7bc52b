"""What every run of the demo must print."""

import re


def assert_whole_story(output):
    terms = re.findall(r"(\w+) +leads with token (\d+)", output)
    assert {holder for holder, _ in terms} == {"alpha", "bravo", "charlie"}, output
    tokens = [int(token) for _, token in terms]
    assert tokens == sorted(set(tokens))
    assert re.search(r"(?s)leads.*gets SIGTERM.*leads.*gets SIGKILL.*leads", output)
    # A gap with a minus sign would be an overlap.
    assert re.search(r"Handover after SIGTERM +[0-9.]+ m?s", output)
    assert re.search(r"Takeover after SIGKILL +[0-9.]+ m?s", output)
    assert "\x1b" not in output
