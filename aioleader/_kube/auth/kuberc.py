"""Which credential plugins may run, by the policy in kubectl's preferences file.

A kubeconfig can name any program as its plugin. Since version 1.35, a user's kuberc can limit
which of them kubectl runs. kubectl ignores the policy if the file is broken, or if the policy is
not in its first document. This module is stricter: it runs nothing that any document forbids, and
nothing at all if the file cannot be parsed.
"""

import os
from pathlib import Path

from aioleader._core.errors import ConfigurationError
from aioleader._core.names import quoted
from aioleader._environment import expand_home, find_program, variable
from aioleader._kube.auth.document import parse_all
from aioleader._kube.auth.files import read_bytes
from aioleader._kube.auth.kubeconfig import Section

_POLICY, _ALLOWLIST = "credentialPluginPolicy", "credentialPluginAllowlist"


def check_plugin_policy(program: str) -> None:
    """Raise `ConfigurationError` unless the program at this absolute path may run. Blocks."""
    if not (path := _kuberc_path()):
        return
    try:
        documents = parse_all(read_bytes(path), path, "kuberc")
        allowed = all(_allows(Section("the top level", path, each), program) for each in documents)
    except ConfigurationError as error:
        raise ConfigurationError(
            f"cannot tell whether the kuberc allows credential plugins: {error}. "
            "With KUBERC=off, no kuberc is read"
        ) from None
    if not allowed:
        raise ConfigurationError(
            f"{_POLICY} in {path} does not allow the credential plugin {quoted(program)}: if you "
            f"trust that program, set the policy to Allowlist and add it to {_ALLOWLIST}"
        )


def _kuberc_path() -> Path | None:
    """The file to obey, if any. As in kubectl, either of two variables can turn it off."""
    named = variable("KUBERC")
    if named == "off" or variable("KUBECTL_KUBERC").lower() == "false":
        return None
    try:
        path = expand_home(named or "~/.kube/kuberc")
    except RuntimeError:  # A container's user may have no home.
        return Path(named) if named else None
    # As in kubectl, only the default file may be missing. `Path.exists` would raise if the
    # container's user has no permission to read HOME.
    return path if named or os.access(path, os.F_OK) else None


def _allows(preferences: Section, program: str) -> bool:
    policy = preferences.get(_POLICY, str) or "AllowAll"
    if policy not in ("AllowAll", "DenyAll", "Allowlist"):
        raise ConfigurationError(
            f"{_POLICY} in {preferences.file} is {quoted(policy)}; "
            "set it to AllowAll, DenyAll or Allowlist"
        )
    if policy != "Allowlist":
        if preferences.fields.get(_ALLOWLIST) is not None:
            raise ConfigurationError(
                f"{preferences.file} has a {_ALLOWLIST}; remove it, or set {_POLICY} to Allowlist"
            )
        return policy == "AllowAll"
    names = [_listed_name(entry) for entry in preferences.children(_ALLOWLIST)]
    return any(_is_same_program(find_program(name), program) for name in names)


def _listed_name(entry: Section) -> str:
    # kubectl 1.35 calls the field `name`, and later versions prefer `command`.
    names = {entry.get("name", str), entry.get("command", str)} - {""}
    if len(names) != 1 or (name := names.pop()) != os.path.normpath(name):
        raise ConfigurationError(
            f"{entry} must give one program as its name or command, such as aws or "
            "/usr/bin/aws, with no '.', '..' or '//' in the path"
        )
    return name


def _is_same_program(listed: str | None, program: str) -> bool:
    """kubectl compares the paths as text, so a link to a listed program is not itself listed.
    We also compare the real paths, because a '..' after a link can lead to another program."""
    if listed is None or os.path.normpath(listed) != os.path.normpath(program):
        return False
    return os.path.realpath(listed) == os.path.realpath(program)
