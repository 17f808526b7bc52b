"""The options of an election or a set of shards, once checked. `Election` documents them."""

from collections.abc import Callable

import attrs

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import (
    check_address,
    check_bool,
    check_identity,
    check_name,
    check_namespace,
    quoted,
)
from aioleader._core.preference import NO_PREFERENCE, Preference
from aioleader._core.timing import Timing
from aioleader.backends import Backend
from aioleader.backends._choice import check_backend


def _check_exit_on(exit_on: str | None) -> str | None:
    if exit_on not in (None, "never", "overrun", "loss"):
        raise ConfigurationError(
            f"exit_on={quoted(exit_on)} is unknown: use 'never', 'overrun' or 'loss', or leave "
            "it out"
        )
    return exit_on


def _is_bool(_: object, field: "attrs.Attribute[bool]", value: bool) -> None:
    check_bool(field.name, value)


@attrs.frozen(kw_only=True)
class Options:
    name: str = attrs.field(converter=check_name)
    timing: Timing
    identity: str | None = attrs.field(converter=attrs.converters.optional(check_identity))
    backend: Backend | str | None = attrs.field(converter=check_backend, repr=False)
    """Left out of `repr`, because it may be a URL with a password."""
    namespace: str | None = attrs.field(converter=attrs.converters.optional(check_namespace))
    address: str | None = attrs.field(converter=attrs.converters.optional(check_address))
    exit_on: str | None = attrs.field(converter=_check_exit_on)
    handle_sigterm: bool = attrs.field(validator=_is_bool)
    fast_failover: bool = attrs.field(validator=_is_bool)
    preference: Preference = NO_PREFERENCE
    eligible: Callable[[], object] | None = None
    log_stuck_work: bool = True
    """Whether to log the stacks of work that does not stop. `aioleader run` turns this off: its
    work is a child process, which has no stack of ours and which a helper process kills before the
    Lease expires."""
