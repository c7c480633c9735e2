"""How the tests share the workers of pytest-xdist."""

import gc

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file shares its fixtures, and all tests on ranks share one launch of four processes."""
    for item in items:
        is_on_ranks = item.path.parent.name == "distributed"
        item.add_marker(pytest.mark.xdist_group("ranks" if is_on_ranks else item.path.stem))


def pytest_collection_finish():
    """The frameworks' modules hold many objects, which each full collection would visit.

    Paddle's bytecode tracer collects for every frame that it translates.
    """
    gc.freeze()
