"""Which tests share a worker of pytest-xdist."""

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file shares its fixtures, and all tests on ranks share one launch of four processes."""
    for item in items:
        is_on_ranks = item.path.parent.name == "distributed"
        item.add_marker(pytest.mark.xdist_group("ranks" if is_on_ranks else item.path.stem))
