"""Checks the environments that the Makefile builds from setup.py."""

import importlib.metadata
import os

import pytest
from packaging.requirements import Requirement
from packaging.version import Version


@pytest.mark.skipif("REM_TSRL_TEST_LOWEST" not in os.environ, reason="run by `make test-lowest`")
@pytest.mark.parametrize(
    "extra",
    [
        "",
        "dev",
        pytest.param("minatar", marks=pytest.mark.minatar),
        pytest.param("rlds", marks=pytest.mark.rlds),
    ],
)
def test_installed_versions_equal_the_lower_bounds(extra):
    lower_bounds = {}
    for requirement in map(Requirement, importlib.metadata.requires("rem_tsrl")):
        marker = requirement.marker
        if marker.evaluate({"extra": extra}) if marker else not extra:
            for specifier in requirement.specifier:
                if specifier.operator == ">=":
                    lower_bounds[requirement.name] = Version(specifier.version)
    assert lower_bounds
    assert {
        name: Version(importlib.metadata.version(name)) for name in lower_bounds
    } == lower_bounds
