"""Small weights share shelves of huge pages."""

import weakref

import numpy as np

from fastdeploy.devices import on_huge_pages


def test_arrays_start_as_aligned_zeros_and_never_overlap():
    sizes = [20_001, 7 << 20, 99, 9 << 20, *[(5 << 20) + 3] * 8]
    arrays = []
    for number, size in enumerate(sizes, 1):
        arrays.append(array := on_huge_pages([size], np.uint8))
        assert not array.any() and (size < 100 or array.ctypes.data % 64 == 0)
        array[:] = number
    assert [(array.min(), array.max()) for array in arrays] == [(n, n) for n in range(1, 13)]


def test_a_shelf_goes_with_its_last_array():
    arrays = [on_huge_pages([1 << 20], np.float32) for _ in range(16)]
    middle = arrays[8]  # it shares its shelf with no earlier test
    shelf = weakref.ref(middle.base)
    assert sum(array.base is shelf() for array in arrays) > 1
    del arrays
    assert shelf() is not None
    del middle
    assert shelf() is None
