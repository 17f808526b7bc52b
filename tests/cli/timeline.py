"""What every run of the demo must print."""

import re


def assert_whole_story(output, *, proof=True):
    terms = re.findall(r"(\w+) +leads with token (\d+)", output)
    assert {holder for holder, _ in terms} == {"alpha", "bravo", "charlie", "delta"}, output
    tokens = [int(token) for _, token in terms]
    assert tokens == sorted(set(tokens))
    assert re.search(r"(?s)leads.*gets SIGTERM.*leads.*gets SIGKILL.*leads.*freezes.*leads", output)
    # A gap with a minus sign would be an overlap.
    assert re.search(r"Handover after SIGTERM +[0-9.]+ m?s", output)
    how = "the kernel proved the death" if proof else "with no proof"
    assert re.search(rf"Takeover after SIGKILL +[0-9.]+ m?s +{how}", output), output
    assert re.search(r"Takeover after a freeze +[0-9.]+ s ", output)
    assert "freed the holder's lock" not in output.partition("freezes")[2]
    assert "\x1b" not in output
