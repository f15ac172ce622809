"""The versions that the package declares."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_the_lower_bounds_satisfy_each_other():
    declared = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["cluster"]]
    bounds = {}
    for requirement in map(Requirement, declared):
        (bound,) = requirement.specifier
        assert bound.operator == ">="
        bounds[canonicalize_name(requirement.name)] = Version(bound.version)
    for name, bound in bounds.items():
        installed = Version(metadata.version(name))
        assert installed >= bound
        # A later release's requirements say nothing about those of the bound.
        requirements = metadata.requires(name) if installed == bound else None
        for dependency in map(Requirement, requirements or ()):
            version = bounds.get(canonicalize_name(dependency.name))
            if version and (not dependency.marker or dependency.marker.evaluate()):
                assert version in dependency.specifier, f"{name} requires {dependency}"


def test_the_required_python_is_the_tested_one():
    assert PROJECT["requires-python"] == f">={(ROOT / '.python-version').read_text().strip()}"
