"""Imports point one way."""

import ast
import pathlib

import rem_tsrl

# A module may import only from its own package and from earlier layers.
LAYERS = [
    {"losses"},
    {"networks"},
    {"optimizers"},
    {"errors", "cache", "checkpoint_keys", "thresholds"},
    {"specs", "buckets", "protos", "progress"},
    {"settings", "imports", "files", "locks"},
    {"data"},
    {"envs", "agents"},
    {"dynamics"},
    {"model_based", "storage"},
    {"deployment", "reporting"},
    {"training"},
    {"ope"},
    {"selection", "collection"},
    {"workflows"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def find_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rem_tsrl"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


def test_imports_point_one_way():
    root = pathlib.Path(rem_tsrl.__file__).parent
    edges = {
        (path.relative_to(root).parts[0].removesuffix(".py"), package)
        for path in root.rglob("*.py")
        for package in find_imported_packages(path)
    }
    assert ("selection", "training") in edges
    assert not [(a, b) for a, b in edges if a != b and LEVELS[b] >= LEVELS[a]]
