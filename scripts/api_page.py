"""Write docs/api.md from the docstrings and signatures. With --check, only compare."""

import argparse
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

CHECKOUT = Path(__file__).resolve().parents[1]
PAGE = CHECKOUT / "docs" / "api.md"
WIDTH = 100

INTRODUCTION = """\
# API

<!-- Do not edit. `nox -s api` writes this page from the docstrings. -->

Whatever is not listed here is private. A `Duration` is seconds or a `timedelta`. A `Runnable` is
anything that has `running()`."""


def page() -> str:
    package = griffe.load("aioleader", search_paths=[CHECKOUT], docstring_parser="google")
    children = [each for name, each in sorted(package.modules.items()) if name[0] != "_"]
    modules = [package, *children]
    public = {each.canonical_path for module in modules for each in exports(module)}
    blocks = [INTRODUCTION, "\n".join(contents_line(module) for module in modules)]
    for module in modules:
        blocks += [heading(2, module.path, module.path), *docstring_blocks(module)]
        for each in exports(module):
            blocks.append(heading(3, each.name, each.path))
            blocks += class_blocks(each, public) if each.is_class else member_blocks(each)
    return "\n\n".join(blocks) + "\n"


def exports(module: griffe.Module) -> list[griffe.Object]:
    """What `__all__` names: functions, then classes, then errors."""
    found = [module[str(name)] for name in module.exports]
    return sorted(found, key=lambda each: (each.is_class, each.is_class and is_error(each)))


def is_error(cls: griffe.Class) -> bool:
    return any(each.name == "AioleaderError" for each in (cls, *cls.mro()))


def contents_line(module: griffe.Module) -> str:
    links = ", ".join(f"[`{each.name}`](#{each.path})" for each in exports(module))
    return f"- `{module.path}`: {links}"


def heading(level: int, text: str, anchor: str) -> str:
    # Unlike a heading's own id, an HTML anchor is the same on the site and in a repository browser.
    return f'<a id="{anchor}"></a>\n\n{"#" * level} `{text}`'


def class_blocks(cls: griffe.Class, public: set[str]) -> Iterator[str]:
    private = [base for base in cls.bases if is_private_class(base, cls, public)]
    bases = ", ".join(str(base) for base in cls.bases if base not in private)
    lines = [f"class {cls.name}({bases}):" if bases else f"class {cls.name}:"]
    init = cls.members.get("__init__")
    # A class that is made from a private object is one that users only receive.
    if init and not any(is_private_class(p.annotation, cls, public) for p in init.parameters):
        yield code(*lines, textwrap.indent(signature(init, WIDTH - 4), "    "))
    else:
        yield code(lines[0] + " ...")
    yield from docstring_blocks(cls)
    members = [each for name, each in cls.all_members.items() if name[0] != "_"]
    if attributes := [each for each in members if each.is_attribute and each.docstring]:
        title = "Members" if "Enum" in bases else "Properties"
        yield bullets(title, [(declaration(each), each.docstring.value) for each in attributes])
    for method in (each for each in members if each.is_function):
        yield heading(4, f"{cls.name}.{method.name}", f"{cls.path}.{method.name}")
        yield from member_blocks(method)


def is_private_class(name: griffe.Expr | str | None, user: griffe.Class, public: set[str]) -> bool:
    path = getattr(name, "canonical_path", "")
    if not path.startswith("aioleader.") or path in public:
        return False
    found = user.modules_collection[path]
    if not found.is_class or "Protocol" in map(str, found.bases):  # Users' objects fit a protocol.
        return False
    return found.canonical_path not in public


def member_blocks(member: griffe.Function | griffe.Attribute) -> Iterator[str]:
    yield code(signature(member, WIDTH) if member.is_function else declaration(member))
    yield from docstring_blocks(member)


def signature(function: griffe.Function, width: int) -> str:
    kinds, parts = griffe.ParameterKind, []
    parameters = [each for each in function.parameters if each.name != "self"]
    for each in parameters:
        if each.kind is kinds.keyword_only and not any(part[0] == "*" for part in parts):
            parts.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        default = "" if stars or each.default is None else f" = {each.default}"
        parts.append(f"{stars}{each.name}: {each.annotation}{default}")
    if positional := sum(each.kind is kinds.positional_only for each in parameters):
        parts.insert(positional, "/")
    start = f"{'async ' * ('async' in function.labels)}def {function.name}("
    end = f") -> {function.returns}"
    text = start + ", ".join(parts) + end
    if len(text) > width:
        text = "\n".join([start, *(f"    {part}," for part in parts), end])
    return "\n".join([*(f"@{each.value}" for each in function.decorators), text])


def declaration(attribute: griffe.Attribute) -> str:
    if attribute.annotation:
        return f"{attribute.name}: {attribute.annotation}"
    return f"{attribute.name} = {attribute.value}"


def docstring_blocks(owner: griffe.Object) -> Iterator[str]:
    for section in owner.docstring.parsed if owner.docstring else ():
        match section:
            case griffe.DocstringSectionText():
                yield section.value
            case griffe.DocstringSectionParameters():
                yield bullets("Arguments", [(e.name, e.description) for e in section.value])
            case griffe.DocstringSectionRaises():
                yield bullets("Raises", [(e.annotation, e.description) for e in section.value])
            case griffe.DocstringSectionAttributes():
                yield bullets("Attributes", [(typed(e), e.description) for e in section.value])
            case griffe.DocstringSectionReturns() | griffe.DocstringSectionYields():
                text = " ".join(each.description for each in section.value)
                yield f"**{section.kind.value.title()}:** {text}"
            case _:
                sys.exit(
                    f"The docstring of {owner.path} has a section of the kind "
                    f"'{section.kind.value}'. Use plain text, Args, Attributes, Returns, Yields "
                    "or Raises."
                )


def typed(attribute: griffe.DocstringAttribute) -> str:
    return f"{attribute.name}: {attribute.annotation}" if attribute.annotation else attribute.name


def bullets(title: str, items: list[tuple[object, str]]) -> str:
    lines = (f"- `{name}`: {textwrap.indent(text, '    ').lstrip()}" for name, text in items)
    return "\n".join([f"**{title}**", "", *lines])


def code(*lines: str) -> str:
    # Not "python", which marks the examples that the tests run.
    return "\n".join(["```py", *lines, "```"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    if not parser.parse_args().check:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/api.md is out of date. Run: nox -s api")


if __name__ == "__main__":
    main()
