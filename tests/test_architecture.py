"""Rules for the source as a whole. `lint-imports` checks the order of the packages."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[1] / "src" / "widthwise"


@pytest.fixture(scope="module")
def nodes():
    """Every syntax node of the source, with its file's path inside the package."""
    return [
        (path.relative_to(SOURCE_DIRECTORY), node)
        for path in sorted(SOURCE_DIRECTORY.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_bytes()))
    ]


def collect_names(*expressions):
    """Return the identifiers and attribute names in the expressions."""
    return {
        node.id if isinstance(node, ast.Name) else node.attr
        for expression in expressions
        for node in ast.walk(expression)
        if isinstance(node, ast.Name | ast.Attribute)
    }


def find_layer_classes(nodes):
    """Return the names of all direct and indirect subclasses of `Layer`."""
    bases = {n.name: collect_names(*n.bases) for _, n in nodes if isinstance(n, ast.ClassDef)}
    names = {"Layer"}
    while subclasses := {name for name in bases if bases[name] & names} - names:
        names |= subclasses
    return names - {"Layer"}


def find_tested_classes(node):
    """Return the names in the class argument of `isinstance`, `issubclass` or a `case` pattern."""
    match node:
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
            return collect_names(classes)
        case ast.MatchClass(cls=cls):
            return collect_names(cls)
    return set()


def test_no_two_classes_share_a_name(nodes):
    paths = defaultdict(list)
    for path, node in nodes:
        if isinstance(node, ast.ClassDef):
            paths[node.name.lstrip("_")].append(str(path))
    assert {name: files for name, files in paths.items() if len(files) > 1} == {}


def test_only_the_layers_package_tests_for_a_layers_class(nodes):
    layer_classes = find_layer_classes(nodes)
    violations = [(path, node) for path, node in nodes if find_tested_classes(node) & layer_classes]
    assert any(path.parts[0] == "layers" for path, _ in violations)
    assert [f"{path}:{node.lineno}" for path, node in violations if path.parts[0] != "layers"] == []


def test_only_the_front_ends_import_the_top_level_package(nodes):
    # Its lazy attributes would hide an upward import from lint-imports.
    importers = {
        path.parts[0]
        for path, node in nodes
        if (isinstance(node, ast.alias) and node.name == "widthwise")
        or (isinstance(node, ast.ImportFrom) and node.module == "widthwise")
    }
    assert importers <= {"experiments", "cli"}
