"""A quick tour of every kernel: each op test runs only as far as its first few calls.

`pytest -p tests.first_calls` fits the suite to a slow tool, such as compute-sanitizer.
"""

import contextlib
import itertools
import unittest
from unittest import mock

import numpy as np

from fastdeploy._binding import dispatch
from tests.backends import all_backends


def stop_early(backend, limit, through=lambda binding, op, values: binding(op, values)):
    """Has `backend` skip the rest of each test once it has made `limit` calls."""
    kind = type(backend.put(np.zeros(1)))
    binding = dispatch.bindings.get(kind) or dispatch._find_binding("", kind)
    unlimited = backend.active

    @contextlib.contextmanager
    def active():
        numbers = itertools.count(1)

        def call(op, values):
            if next(numbers) > limit:
                raise unittest.SkipTest(f"past its first {limit} calls")
            return through(binding, op, values)

        with unlimited(), mock.patch.dict(dispatch.bindings, {kind: call}):
            yield

    backend.active = active


def pytest_configure():
    for backend in all_backends().values():
        stop_early(backend, 4)
