"""The flags that several commands share."""

import functools
import re
from collections.abc import Callable
from typing import Any

import attrs
import click

from aioleader._core.names import check_namespace
from aioleader._core.rights import FLAGS
from aioleader._core.shards.keys import LONGEST_KEY, Key
from aioleader.backends import KubernetesBackend
from aioleader.backends._choice import (
    BACKENDS,
    CHOICES,
    ChosenBackend,
    choose_backend,
    is_backend_name,
)

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

WHERE_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig", "--backend")

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_LONGEST_DURATION = 40  # Characters. The patterns below are slow on thousands of digits.
_NUMBER = r"[0-9]*\.?[0-9]+"
_PART = rf"({_NUMBER})(ms|s|m|h)"


def parse_duration(text: str) -> float:
    """Convert a Go duration such as 1m30s, or a bare number of seconds, to seconds."""
    if len(text) > _LONGEST_DURATION:
        raise click.BadParameter(f"a duration has at most {_LONGEST_DURATION} characters.")
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not text or re.sub(_PART, "", text):
        raise click.BadParameter(f"{text!r} is not a duration: write it like 15s, 500ms or 1m30s.")
    return round(sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, text)), 9)


def duration_option(flag: str, text: str, default: str | None = None) -> Decorator:
    return click.option(
        flag, type=parse_duration, metavar="DURATION", default=default, show_default=True, help=text
    )


def output_option(default: str) -> Decorator:
    formats = click.Choice([default, "json"])
    return click.option("-o", "--output", type=formats, default=default, help="Output format.")


def _all_of(*options: Decorator) -> Decorator:
    """One decorator that adds `options`, in the order in which the help should list them."""
    return lambda command: functools.reduce(lambda c, option: option(c), options[::-1], command)


timing_options = _all_of(
    duration_option("--lease-duration", "How long others wait for a renewal. Default: 15s."),
    duration_option(
        "--renew-deadline",
        "How long a term lasts without a renewal. Default: 2/3 of the lease duration.",
    ),
    duration_option(
        "--retry-period", "The time between renewals. Default: 2/15 of the lease duration."
    ),
)


def feature_options(command: Command) -> Command:
    """Add a flag, such as `--shards`, for each feature that needs RBAC rights of its own. The
    command gets the names of the flags that the user gave as `features`."""

    options = (click.option(f"--{name}", is_flag=True, help=text) for name, text in FLAGS.items())

    @_all_of(*options)
    @functools.wraps(command)
    def with_features(**flags: Any) -> Any:
        features = {name for name in FLAGS if flags.pop(name.replace("-", "_"))}
        return command(features=features, **flags)

    return with_features


@attrs.frozen
class Where:
    """What the flags say about where the Leases are."""

    backend: str | None = attrs.field(repr=False)  # It may be a URL with a password.
    namespace: str | None
    context: str | None
    kubeconfig: str | None

    @property
    def kubernetes_flag(self) -> str | None:
        """The flag that chooses Kubernetes, if one was typed."""
        if self.backend == "kubernetes":
            return "--backend"
        typed = [f for f in ("kubeconfig", "context", "namespace") if getattr(self, f) is not None]
        return f"--{typed[0]}" if typed and not self.backend else None

    def kubernetes(self) -> KubernetesBackend:
        return KubernetesBackend(self.namespace, kubeconfig=self.kubeconfig, context=self.context)

    def choose(self) -> ChosenBackend:
        if flag := self.kubernetes_flag:
            return ChosenBackend(self.kubernetes(), f"{flag} was given")
        choice = choose_backend(self.backend)
        return attrs.evolve(choice, why="--backend was given") if self.backend else choice


def where_options(command: Command) -> Command:
    """Add kubectl's flags and `--backend`, and pass them on as `where`."""

    @click.option("-n", "--namespace", metavar="NAME", help="The namespace. Chooses Kubernetes.")
    @click.option("--context", metavar="NAME", help="The kubeconfig context. Chooses Kubernetes.")
    @click.option("--kubeconfig", type=click.Path(), help="A kubeconfig. Chooses Kubernetes.")
    @click.option(
        "--backend",
        metavar="NAME|URL",
        shell_complete=lambda _, __, typed: [name for name in BACKENDS if name.startswith(typed)],
        help=f"Where Leases are kept: {', '.join(BACKENDS)}, or a postgresql:// URL.",
    )
    @functools.wraps(command)
    def with_where(**flags: Any) -> Any:
        where = Where(*(flags.pop(field.name) for field in attrs.fields(Where)))
        # No message repeats the value, which may be a URL with a password.
        if where.backend is not None and not is_backend_name(where.backend):
            raise click.UsageError(f"--backend takes {CHOICES}.")
        if where.namespace is not None:
            check_namespace(where.namespace)
        # With `--context "$UNSET"`, we must not fall back to whichever cluster is the default.
        if "" in (where.context, where.kubeconfig):
            raise click.UsageError("--context or --kubeconfig is empty: name one, or leave it out.")
        if (where.context or where.kubeconfig) and not where.kubernetes_flag:
            raise click.UsageError(
                "--context and --kubeconfig are for Kubernetes: drop them, or --backend."
            )
        return command(where=where, **flags)

    return with_where


def parse_key(_: click.Context, __: click.Parameter, text: str | None) -> Key | None:
    """The value of `--key`. It is not stripped, since white space may be part of a key."""
    if text is not None and len(text) > LONGEST_KEY:
        raise click.BadParameter(f"a key has at most {LONGEST_KEY} characters, not {len(text)}.")
    return None if text is None else Key.of(text)
