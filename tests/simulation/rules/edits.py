"""The ways to take a rule out. Each is a function that changes a marked node of a syntax tree.

Prefer `always`, `never` and `removed`. The others quote code, so a rename can break them.
"""

import ast
import copy


def always(tree, node):
    """Make the marked condition true."""
    _replace(tree, _condition_of(node), ast.Constant(True))


def never(tree, node):
    """Make the marked condition false."""
    _replace(tree, _condition_of(node), ast.Constant(False))


def removed(tree, node):
    """Leave out the marked statement, operand, argument or element."""
    match _parent_of(tree, node):
        case _ if isinstance(node, ast.stmt):
            _replace(tree, node, ast.Pass())
        case ast.BinOp(left, _, right) | ast.BoolOp(_, [left, right]) as parent:
            _replace(tree, parent, right if node is left else left)
        case _:
            _replace(tree, node)


def becomes(code):
    """Replace the marked value or condition with `code`, in which `it` stands for the original."""

    def edit(tree, node):
        original, new = _value_of(node), ast.parse(code, mode="eval")
        for each in list(ast.walk(new)):
            if isinstance(each, ast.Name) and each.id == "it":
                _replace(new, each, copy.deepcopy(original))
        _replace(tree, original, new.body)

    return edit


def preceded_by(code):
    """Run `code` before the marked statement."""
    return lambda tree, node: _replace(tree, node, *ast.parse(code).body, node)


def followed_by(code):
    """Run `code` after the marked statement."""
    return lambda tree, node: _replace(tree, node, node, *ast.parse(code).body)


def _value_of(node):
    """The expression that a statement tests, loops over, assigns or returns."""
    match node:
        case ast.expr():
            return node
        case ast.If() | ast.While():
            return node.test
        case ast.For():
            return node.iter
    return node.value


def _condition_of(node):
    value = _value_of(node)
    return value.test if isinstance(value, ast.IfExp) else value


def _parent_of(tree, node):
    return next(each for each in ast.walk(tree) if node in ast.iter_child_nodes(each))


def _replace(tree, node, *new):
    parent = _parent_of(tree, node)
    for field, value in ast.iter_fields(parent):
        if value is node:
            (only,) = new
            setattr(parent, field, only)
        elif isinstance(value, list) and node in value:
            index = value.index(node)
            value[index : index + 1] = new
