import os
from unittest import mock

import pytest

from fastdeploy.models import _mkl


@pytest.mark.parametrize(
    ("vendor", "isas", "before", "after"),
    [
        (b"AuthenticAMD", ["portable", "avx2"], None, "5"),
        (b"AuthenticAMD", ["portable", "avx2"], "0", "0"),
        (b"AuthenticAMD", ["portable"], None, None),
        (b"GenuineIntel", ["portable", "avx2", "avx512"], None, None),
    ],
)
def test_avx2_is_asked_for_only_on_amd_that_has_it(vendor, isas, before, after):
    with (
        mock.patch.dict(os.environ, {"MKL_DEBUG_CPU_TYPE": before} if before else {}, clear=True),
        mock.patch.object(_mkl.dlpack, "supported_isas", return_value=isas),
        mock.patch.object(_mkl.Path, "open", mock.mock_open(read_data=b"vendor_id\t: " + vendor)),
    ):
        _mkl.use_avx2_on_amd()
        assert os.environ.get("MKL_DEBUG_CPU_TYPE") == after
