"""A cron expression as people type and paste it: what is tidied, and what is refused.

An expression is refused where schedulers disagree on its meaning, or where it cannot mean what it
seems to. Each refusal says what to write. Stored expressions do not pass through here.
"""

import re
import unicodedata

import attrs

from aioleader._core.schedules.cron import (
    FIELDS,
    MONTH_DAY,
    WEEKDAY,
    CronError,
    Dates,
    Field,
    six_fields,
)

LONGEST_CRON = 500

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_WEEKDAYS = [word[:3] for word in WEEKDAY.words]
_STARTS_A_WEEKDAY = re.compile(rf"[\d*?+~]|[LH]\b|{'|'.join(_WEEKDAYS)}", re.IGNORECASE)


def as_typed(text: str) -> str:
    """Undo what editors, web pages and env files do to a value.

    They add quotes, invisible characters and white space, and put in typographic dashes and stars.
    """
    text = unicodedata.normalize("NFKC", text).replace("\N{ASTERISK OPERATOR}", "*")
    text = re.sub("[\N{HYPHEN}-\N{HORIZONTAL BAR}\N{MINUS SIGN}]", "-", text)
    visible = "".join(each for each in text if unicodedata.category(each) != "Cf")
    return " ".join(visible.split()).strip(" '\"`\u2018\u2019\u201c\u201d\u201e")


def checked_cron(given: object) -> tuple[str, str | None]:
    """Check a user's expression.

    Returns the expression in the form to store, and the zone of its `CRON_TZ=` prefix, if any.
    """
    if not isinstance(given, str) or len(given) > LONGEST_CRON:
        raise CronError(f"give a str of at most {LONGEST_CRON} characters, or use every=")
    text, zone = as_typed(given), None
    if found := re.fullmatch(r"(?:CRON_)?TZ ?= ?(\S+) (.*)", text, re.IGNORECASE):
        zone, text = found[1], as_typed(found[2])
    text = re.sub(r"^cron\((.*)\)$", r"\1", text)  # AWS wraps its expressions in this.
    text = re.sub(r"(?<=\w) ?([,-]) ?(?=\w)| ?(/) ?(?=\d)", r"\1\2", text)  # `1, 3` is `1,3`.
    if text.lower().startswith(("@", "rate(")):
        text = _expand_macro(text)
    fields = text.split()
    _refuse_text_after(fields)
    _refuse_quartz_and_aws(fields)
    items = [
        (field, item)
        for field, listed in zip(FIELDS, six_fields(text), strict=True)
        for item in listed.removeprefix("+").split(",")
    ]
    for field, item in items:
        _refuse_extension(field, item)
    # Check the day fields before the steps. People write `*/100,1-7` to make Debian's cron require
    # both day fields. If they followed our advice to drop that step, either field would be enough.
    _refuse_unclear_days(fields)
    for field, item in items:
        _refuse_misleading_step(field, item)
    return text, zone


def _expand_macro(text: str) -> str:
    name, *rest = text.split()
    name = name.lower()
    if name == "@reboot":
        raise CronError("a schedule needs times: to run at the start of each term, use a job")
    if name == "@every" or name.startswith("rate("):
        raise CronError("for a fixed interval, give the seconds as in every=300, and no expression")
    if name not in _MACROS:
        raise CronError(f"write five fields, as in '30 2 * * *', or one of {', '.join(_MACROS)}")
    if rest:
        raise _text_after(name)
    return _MACROS[name]


def _refuse_text_after(fields: list[str]) -> None:
    for index in range(5, len(fields)):
        if not _STARTS_A_WEEKDAY.match(fields[index]):
            raise _text_after(" ".join(fields[:index]))


def _text_after(expression: str) -> CronError:
    return CronError(
        f"what follows {expression!r} is no weekday: leave out any user, command or comment, and "
        "give a time zone as tz="
    )


def _refuse_quartz_and_aws(fields: list[str]) -> None:
    """Refuse an expression that was written for Quartz or AWS, and would mean other days here.

    Those schedulers require a `?` in one of the day fields, by which we recognize them. They number
    Sunday as 1 where we number it as 0, and their last field can be a year.
    """

    def with_names(fields: list[str], sunday: int) -> str:
        weekday = re.sub(
            r"(?<![#/\d])[0-7](?!\d)", lambda n: _WEEKDAYS[(int(n[0]) - sunday) % 7], fields[-1]
        )
        return " ".join([*fields[:-1], weekday])

    is_aws = len(fields) == 6 and "?" in (fields[2], fields[4])
    if is_aws or (len(fields) == 7 and "?" in (fields[3], fields[5])):
        raise CronError(
            f"it ends with a year, as in {'AWS' if is_aws else 'Quartz'}: write "
            f"{with_names(fields[:-1], sunday=1)!r}"
            + ("" if fields[-1] == "*" else ", and check run.due.year in the function")
        )
    # Quartz has no weekday 0, so an expression that names it is not from Quartz.
    if len(fields) == 6 and fields[3] == "?" and not re.search(r"\b0(?!\d)", fields[5]):
        quartz, spring = with_names(fields, sunday=1), with_names(fields, sunday=0)
        if quartz != spring:
            raise CronError(
                f"schedulers number the weekdays differently: write {quartz!r} if it comes from "
                f"Quartz, or {spring!r} if it comes from Spring"
            )


def _refuse_extension(field: Field, item: str) -> None:
    """Refuse syntax that only some other schedulers have, such as Jenkins's `H`."""
    if re.match(r"H\b", item) or "~" in item:
        raise CronError(
            f"{item!r} leaves the {field.name} to chance, and all replicas must agree on it: "
            "choose a number, as in 7 or 7-59/15"
        )
    if field is MONTH_DAY and re.fullmatch(r"\d+W|L-\d+|LW?/\d+", item):
        raise CronError(
            f"{item!r} is not supported: write days, L for the last day of the month or LW for its "
            "last working day, or run daily and check run.due in the function"
        )


def _refuse_unclear_days(fields: list[str]) -> None:
    """Refuse an expression if schedulers differ on whether its day and weekday must both match.

    Debian's cron wants both if either field starts with a star. A CronJob wants both if either
    field lists a star with no step. Spring, whose expressions have six fields, always wants both.
    """
    *time, day, month, weekday = fields
    dates = Dates.parse(*six_fields(" ".join(fields))[3:])
    if weekday.startswith("+"):
        return
    has_plain_star = any(re.fullmatch(r"[*?](/0*1)?", i) for i in f"{day},{weekday}".split(","))
    readings = {dates.needs_both, has_plain_star, has_plain_star or len(fields) == 6}
    if len(readings) == 1 or dates.equals(attrs.evolve(dates, needs_both=not dates.needs_both)):
        return
    day, weekday = _without_stars(MONTH_DAY, day), _without_stars(WEEKDAY, weekday)
    either = " ".join([*time[-2:], day, month, weekday])
    both = " ".join([*time, day, month, f"+{weekday}"])
    raise CronError(
        "schedulers disagree on whether its day and its weekday must both match: write "
        f"{either!r}{', without the seconds,' if len(fields) == 6 else ''} if either is enough, "
        f"or {both!r} if both must"
    )


def _without_stars(field: Field, text: str) -> str:
    def spelled_out(star: re.Match[str]) -> str:
        step = star[1] or ""
        is_one_value = len(field.values(f"*{step}")) == 1
        return str(field.lowest) if is_one_value else f"{field.lowest}-{field.highest}{step}"

    return re.sub(r"[*?](/\d+)?", spelled_out, text)


def _refuse_misleading_step(field: Field, item: str) -> None:
    start, _, step = item.partition("/")
    if not step:
        return
    values = field.values(item)
    if values.step > (7 if field is WEEKDAY else field.highest - field.lowest + 1):
        raise CronError(
            f"a step does not count past the last {field.name}, so {item} means only "
            f"{values[0]}: write that, or give the interval in seconds as every="
        )
    # A step such as MON/2 runs up to weekday 6 in a CronJob, but up to 7, Sunday, elsewhere.
    if field is WEEKDAY and start.isalnum() and 7 in values and 0 not in values:
        names = [_WEEKDAYS[value % 7] for value in values]
        raise CronError(
            f"schedulers disagree on whether {item} includes Sunday: list the days, as in "
            f"{','.join(names)}, with or without SUN"
        )
