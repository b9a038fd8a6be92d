"""Public functions document their arguments, shapes and results, and names begin with a verb."""

import ast
import pathlib
import re

import pytest

PACKAGE = pathlib.Path(__file__).parents[1] / "rem_tsrl"
PATHS = sorted(PACKAGE.rglob("*.py"))
VERBS = set(pathlib.Path(__file__).with_name("verbs.txt").read_text().split())
ARRAY_TYPE = re.compile(r"(jax\.Array|np\.ndarray|ArrayLike)( \| None)?")
SHAPE = re.compile(r"\(.*\)|[Ss]hape|[Ss]calar|PRNG")


def is_property(function):
    return any("property" in ast.unparse(each) for each in function.decorator_list)


def is_override(function):
    return any("override" in ast.unparse(each) for each in function.decorator_list)


def find_public_definitions(node):
    for child in node.body:
        if isinstance(child, ast.FunctionDef | ast.ClassDef) and not child.name.startswith("_"):
            yield child
            if isinstance(child, ast.ClassDef):
                yield from find_public_definitions(child)


def read_section(docstring, title):
    match = re.search(rf"^(?:{title}):\n((?:(?: {{4}}.*)?(?:\n|$))+)", docstring, re.MULTILINE)
    return match[1] if match else ""


def lacks_shape(annotation, description):
    is_array = annotation and ARRAY_TYPE.fullmatch(ast.unparse(annotation))
    return is_array and not SHAPE.search(description)


def find_omissions(node):
    """Yields what the Google-style docstring of a class or function leaves out."""
    docstring = ast.get_docstring(node)
    if is_override(node):  # It inherits its docstring.
        return
    if not docstring:
        yield "docstring"
        return
    if isinstance(node, ast.ClassDef) or is_property(node):
        return
    _, *entries = re.split(r"(?m)^ {4}\**(\w+):", read_section(docstring, "Args"))
    descriptions = dict(zip(entries[::2], entries[1::2], strict=True))
    parameters = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
    for parameter in parameters:
        if parameter.arg not in {"self", "cls", *descriptions}:
            yield f"argument {parameter.arg}"
        elif lacks_shape(parameter.annotation, descriptions.get(parameter.arg)):
            yield f"shape of {parameter.arg}"
    for name in descriptions.keys() - {each.arg for each in parameters}:
        yield f"parameter for the documented {name}"
    result = read_section(docstring, "Returns|Yields") or "".join(
        re.findall(r"^(?:Returns|Yields) .*", docstring)
    )
    if not result and ast.unparse(node.returns) not in ("None", "NoReturn"):
        yield "result"
    elif lacks_shape(node.returns, result):
        yield "shape of the result"


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.relative_to(PACKAGE).as_posix())
def test_public_docstrings_give_arguments_shapes_and_results(path):
    module = ast.parse(path.read_text())
    assert ast.get_docstring(module)
    omissions = [
        f"{node.name} has no {omission}"
        for node in find_public_definitions(module)
        for omission in find_omissions(node)
    ]
    assert not omissions, "\n".join(omissions)


def test_docstring_check_reports_each_omission():
    source = (
        'def scale(x: jax.Array, factor: int) -> int:\n """Scales.\n\n Args:\n     x: Data.\n """'
    )
    (function,) = ast.parse(source).body
    assert list(find_omissions(function)) == ["shape of x", "argument factor", "result"]


def find_functions_without_verb(path):
    """Yields each function's name, and whether it lacks a verb. Named losses are exempt."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef) and not is_property(node):
            is_named_loss = path.parent.name == "losses" and not node.name.startswith("_")
            if not (is_named_loss or node.name.startswith("__")):
                yield node.name, node.name.lstrip("_").partition("_")[0] not in VERBS


def test_function_names_begin_with_a_verb():
    names = [entry for path in PATHS for entry in find_functions_without_verb(path)]
    exceptions = [name for name, lacks_verb in names if lacks_verb]
    assert len(exceptions) < 0.05 * len(names), exceptions
