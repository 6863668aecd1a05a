"""Reads the strings that describe fields and constants. Pydantic could, but at every start of the CLI."""

import ast
import inspect
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic import BaseModel


@cache
def docstrings(source: Any) -> dict[str, str]:
    """The strings that follow the assignments in a module or a class."""
    tree = ast.parse(inspect.getsource(source))
    holder = tree.body[0] if inspect.isclass(source) else tree
    assert isinstance(holder, ast.Module | ast.ClassDef)
    found = {}
    for pair in pairwise(holder.body):
        match pair:
            case (
                ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)),
                ast.Expr(ast.Constant(str(text))),
            ):
                found[name] = text
    return found


def describe(model: type[BaseModel], field: str) -> str:
    owner = next(base for base in model.__mro__ if field in inspect.get_annotations(base))
    return inspect.cleandoc(docstrings(owner).get(field, ""))
