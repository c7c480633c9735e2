"""Each instruction of csrc/cuda/tensor_cores.cuh alone, in the emulator and on a card.

The emulator has its layouts from the PTX manual. Those here are CUTLASS's, from mma_traits_sm80.hpp
and copy_traits_sm75.hpp, so the two would have to share a mistake.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.parity import FLOATS, OpTest, f32, on_backends

ROOT = Path(__file__).parents[2]
# In the order of Probe in tests/emulator/instructions.cu.
PROBES = [
    "mma float16",
    "mma bfloat16",
    "pack pairs",
    "fma pairs",
    "move bits",
    "load",
    "load transposed",
    "copy odd lanes",
    "load from one bank",
    "missing wait",
    "stray copy",
]

on_tensor_cores = on_backends("emulator-hopper", "torch-gpu")


def layout(lanes, values):
    """The index of each [lane, value]. Both are given as (size, stride) pairs, fastest first."""

    def indices(modes):
        found = np.zeros(1, int)
        for size, stride in modes:
            found = np.add.outer(stride * np.arange(size), found).ravel()
        return found

    return np.add.outer(indices(lanes), indices(values))


# Into [M, K], [N, K] and [M, N], each stored column after column.
LEFT = layout([(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)])
RIGHT = layout([(4, 16), (8, 1)], [(2, 8), (2, 64)])
SUMS = layout([(4, 32), (8, 1)], [(2, 16), (2, 8)])
# Into the lanes' chunks, end to end. CUTLASS counts these in bits, and we in 16-bit elements.
LOADED = layout([(32, 2)], [(2, 1), (4, 64)])
TRANSPOSED = layout([(4, 16), (8, 1)], [(2, 8), (4, 64)])
CHUNKS = np.arange(1, 257, dtype=np.int16).reshape(32, 8)


@functools.cache
def built_for(major, minor):
    with tempfile.TemporaryDirectory() as folder:
        flags = f"-std=c++20 -Icsrc -arch=sm_{major}{minor} -shared -Xcompiler=-fPIC".split()
        source, library = "tests/emulator/instructions.cu", f"{folder}/instructions.so"
        subprocess.run(["nvcc", *flags, source, "-o", library], cwd=ROOT, check=True)
        return ctypes.CDLL(library)


class TensorCoreTest(OpTest):
    def probe(self, name, *operands):
        """Each operand has up to 16 bytes for each lane. The result has 16, as int16."""
        given = np.zeros((32, 3, 8), np.int16)
        for at, operand in enumerate(operands):
            given[:, at, : operand.nbytes // 64] = operand.view(np.int16)
        tensors = self.put(given.view(np.int32)), self.put(np.zeros((32, 4), np.int32))
        if self.backend.is_card:
            cuda = self.backend.torch.cuda
            if cuda.get_device_capability() < (8, 0):
                self.skipTest("this card is older than sm_80")
            library = built_for(*cuda.get_device_capability())
            pointers = *(each.data_ptr() for each in tensors), cuda.current_stream().cuda_stream
        else:
            native = self.backend.emulator.native
            library = ctypes.CDLL(native.__file__)
            pointers = *(each.array.ctypes.data for each in tensors), native.current_stream()
        library.run_probe.restype = ctypes.c_char_p
        if error := library.run_probe(PROBES.index(name), *map(ctypes.c_void_p, pointers)):
            raise RuntimeError(error.decode())
        return self.get(tensors[1]).view(np.int16)

    @on_tensor_cores
    def test_mma(self):
        left, right, sums = (self.rng.integers(-99, 99, s) for s in [(16, 16), (8, 16), (16, 8)])
        for dtype in FLOATS[1:]:
            out = self.probe(
                f"mma {dtype.name}",
                left.T.ravel()[LEFT].astype(dtype),
                right.T.ravel()[RIGHT].astype(dtype),
                f32(sums.T.ravel()[SUMS]),
            )
            self.assert_same(out.view(np.float32), f32((sums + left @ right.T).T.ravel()[SUMS]))

    @on_tensor_cores
    def test_pairs_are_rounded_and_packed_low_half_first(self):
        values = self.rng.standard_normal((32, 4), np.float32)
        out = self.probe("pack pairs", CHUNKS, CHUNKS, values)
        self.assert_same(out[:, :2], values[:, :2].astype(FLOATS[1]).view(np.int16))
        self.assert_same(out[:, 2:4], values[:, 2:].astype(FLOATS[2]).view(np.int16))

    @on_tensor_cores
    def test_fma_of_pairs(self):
        values = self.rng.integers(-15, 16, (32, 6))
        out = self.probe("fma pairs", *(values.astype(dtype) for dtype in FLOATS[1:]))
        for at, dtype in zip([0, 2], FLOATS[1:], strict=True):
            expected = values[:, :2] * values[:, 2:4] + values[:, 4:]
            np.testing.assert_array_equal(f32(out[:, at : at + 2].view(dtype)), expected)

    @on_tensor_cores
    def test_moves_of_bits(self):
        words = self.rng.integers(-(2**31), 2**31, (32, 3), np.int32)
        out = self.probe("move bits", words)
        self.assert_same(out[:, :4], words.view(np.uint8)[:, :4].astype(np.int16))
        self.assert_same(out.view(np.int32)[:, 2], words[:, 0] & words[:, 1] ^ words[:, 2])

    @on_tensor_cores
    def test_ldmatrix(self):
        self.assert_same(self.probe("load", CHUNKS), CHUNKS.ravel()[LOADED])
        self.assert_same(self.probe("load transposed", CHUNKS), CHUNKS.ravel()[TRANSPOSED])

    @on_tensor_cores
    def test_a_copy_that_reads_nothing_writes_zeros(self):
        expected = CHUNKS.copy()
        expected[::2] = 0
        self.assert_same(self.probe("copy odd lanes", CHUNKS), expected)

    @on_backends("emulator-hopper")
    def test_the_emulator_catches_faults(self):
        self.assertEqual(np.unique(self.probe("missing wait", CHUNKS)).tolist(), [0x7B7B])
        with self.assertRaisesRegex(RuntimeError, "a chunk outside shared memory"):
            self.probe("stray copy", CHUNKS)

    @on_backends("emulator-hopper")
    def test_bank_conflicts_are_counted(self):
        """Seven of every eight lanes must wait, in the copy and again in the load."""
        for name, conflicts in ("load", 0), ("load from one bank", 2 * 28):
            with self.backend.emulator.counting() as counts:
                self.assert_same(self.probe(name, CHUNKS), CHUNKS.ravel()[LOADED])
            self.assertEqual(counts["bank_conflicts"], conflicts)
