"""How the tests share the workers of pytest-xdist."""

import gc

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file shares its fixtures. So do all tests on ranks, and all tests of the server."""
    for item in items:
        group = {"distributed": "ranks", "server": "server"}.get(item.path.parent.name)
        item.add_marker(pytest.mark.xdist_group(group or item.path.stem))


def pytest_collection_finish():
    """The frameworks' modules hold many objects, which each full collection would visit.

    Paddle's bytecode tracer collects for every frame that it translates.
    """
    gc.freeze()
