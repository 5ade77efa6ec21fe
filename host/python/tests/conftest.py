"""Fixtures. The tests run on the installed package."""

import pytest

import opdock


@pytest.fixture(scope="session")
def registry() -> opdock.Registry:
    return opdock.Registry(search=False, threads=1)


@pytest.fixture
def cpu(registry: opdock.Registry) -> opdock.Workspace:
    return opdock.Workspace(registry, devices=["cpu"])
