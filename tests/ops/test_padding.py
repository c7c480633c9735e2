import itertools

import numpy as np

from fastdeploy.ops.gpu import get_padding_offset, rebuild_padding, speculate_get_padding_offset
from tests.parity import FLOATS, LAYOUTS, OnCpu, OpTest, f32, i32, i64, on_backends

# A prefill of three, an idle row, and a decode of two, in rows of four.
THIS, DECODER, ENCODER = i32([3, 0, 2]), i32([0, 0, 5]), i32([3, 0, 0])
CU_SEQLENS, CUM_OFFSETS, OFFSETS = i32([0, 3, 3, 5]), i32([1, 5, 7]), i32([0, 7, 7])
IDS = i64([[11, 12, 13, 0], [0, 0, 0, 0], [21, 22, 0, 0]])
PACKED = f32([[10], [11], [12], [13], [14]])
LENGTHS = (THIS, DECODER, ENCODER)


def ragged_batch(rng, batch, width):
    """Random prefill, decode and idle rows: boundaries, the three lengths, and output offsets."""
    kind = rng.integers(0, 3, batch)
    this = np.where(kind == 0, 0, rng.integers(1, width + 1, batch))
    kept = np.where(kind == 1, 1, this)
    offsets = np.repeat(np.cumsum(width - kept) - (width - kept), kept)
    arrays = np.cumsum([0, *this]), this, (kind == 2) * 9, (kind == 1) * this, offsets
    return [i32(array) for array in arrays]


class RebuildPaddingTest(OpTest):
    @on_backends()
    def test_worked_example(self):
        out = self.call(rebuild_padding, PACKED, CU_SEQLENS, *LENGTHS, None, 4)
        self.assertEqual(out.ravel().tolist(), [12, 0, 13])
        for size in (None, 3):
            out = self.call(
                rebuild_padding, PACKED, CU_SEQLENS, *LENGTHS, OFFSETS, 4, num_tokens=size
            )
            self.assertEqual(out.ravel().tolist(), [12, 13, 14])

    @on_backends()
    def test_random_batches(self):
        for width, dtype, layout in itertools.product([1, 13, 256, 1030], FLOATS, LAYOUTS):
            *index, offsets = map(layout, ragged_batch(self.rng, 7, 3))
            packed = layout(self.rng.standard_normal((index[0][-1], width)).astype(dtype))
            first = layout(np.ones((8, width), dtype))
            self.check(rebuild_padding, packed, *index, None, max_input_length=3)
            self.check(rebuild_padding, packed, *index, offsets, first, 3, True)
            self.check(rebuild_padding, packed, *index, offsets, first, 3, False)

    @on_backends()
    def test_columns_with_spare_rows(self):
        lengths = [np.append(array, i32([7, 7]))[:, None] for array in LENGTHS]
        self.check(rebuild_padding, PACKED, CU_SEQLENS[:, None], *lengths, OFFSETS, None, 4, False)

    @on_backends()
    def test_idle_rows_between_live_ones(self):
        prefill = i32([0, 2, 0, 1])
        index = i32([0, 0, 2, 2, 3]), prefill, 0 * prefill, prefill
        out = self.call(rebuild_padding, PACKED[:3], *index, None, 2)
        self.assertEqual(out.ravel().tolist(), [0, 11, 0, 12])

    @on_backends()
    def test_tokens_without_encoder_or_decoder_length_are_idle(self):
        out = self.call(rebuild_padding, PACKED, CU_SEQLENS, THIS, 0 * DECODER, ENCODER, None, 4)
        self.assertEqual(out.ravel().tolist(), [12, 0, 0])

    @on_backends()
    def test_empty_step(self):
        index = i32([0, 0, 0]), *[i32([0, 0])] * 3
        nothing = np.zeros((0, 3), np.float32)
        self.assertEqual(
            self.call(rebuild_padding, nothing, *index, None, 3).tolist(), [[0] * 3] * 2
        )
        self.assertEqual(self.call(rebuild_padding, nothing, *index, i32([]), 3).shape, (0, 3))

    @on_backends()
    def test_contents_that_lead_outside(self):
        for message, index in [
            ("cu_seqlens_q .* packed row 9 for output row 2", (i32([0, 3, 9, 9]), *LENGTHS, None)),
            (
                "cu_seqlens_q .* packed row -1 for output row 2",
                (i32([0, 3, -1, 5]), *LENGTHS, None),
            ),
            ("output_padding_offset sends output row 2", (CU_SEQLENS, *LENGTHS, i32([0, 7, 10]))),
        ]:
            self.assert_refused(ValueError, message, rebuild_padding, PACKED, *index, 4)
            if self.backend.is_gpu:
                with self.assert_reported(message.split()[0]):
                    self.assertEqual(self.call(rebuild_padding, PACKED, *index, 4)[2], 0)
        far = (i32([2**31 - 1, 0]), i32([1]), i32([0]), i32([2**31 - 1]), None, 4)
        self.assert_refused(ValueError, f"packed row {2**32 - 3} ", rebuild_padding, PACKED, *far)
        short = (CU_SEQLENS, *LENGTHS, OFFSETS[:2], 4)
        self.assert_refused(
            ValueError, r"\[3 or more\], got \[2\]", rebuild_padding, PACKED, *short
        )

    @on_backends()
    def test_other_generations_are_named(self):
        for arguments in [
            (i32([0, 1, 5]), *LENGTHS, None, 4),
            (CU_SEQLENS, *LENGTHS, None, None, None, True, 0),
        ]:
            message = r"We take the form rebuild_padding\(tmp_out, cu_seqlens_q"
            self.assert_refused(TypeError, message, rebuild_padding, PACKED, *arguments)

    @on_backends()
    def test_cum_offsets_are_refused_whatever_has_spare_slots(self):
        for cum_offsets, this, tokens in [
            ([0, 1, 5], [3, 0, 2], 5),
            ([0, 1, 5], [3, 0, 2], 8),  # spare packed rows
            ([0, 1, 5], [3, 0, 2, 0, 0], 5),
            ([0, 1, 5], [3, 0, 2, 4, 1], 5),  # with an earlier step's lengths
            ([0, 1, 5, 7], [3, 0, 2], 5),
            ([0, 1, 5, 7, 11], [3, 0, 2, 0, 0], 5),
            ([0, 1, 5, 0, 0], [3, 0, 2, 0, 0], 5),  # copied into a larger buffer
            ([0, 2, 4], [2, 2, 1, 0], 5),  # as boundaries they would lose the last row
        ]:
            packed, this = np.ones((tokens, 1), np.float32), i32(this)
            arguments = packed, i32(cum_offsets), this, 0 * this, this, None, 4
            self.assert_refused(TypeError, "holds cum_offsets", rebuild_padding, *arguments)
            if self.backend.is_gpu:
                with self.assert_reported("cu_seqlens_q"):
                    self.call(rebuild_padding, *arguments)
        one_row = PACKED[:3], i32([0]), *LENGTHS, None, 4
        with self.assertRaisesRegex(TypeError, "holds cum_offsets"):
            self.call(rebuild_padding, *one_row)

    @on_backends()
    def test_boundaries_that_resemble_cum_offsets(self):
        for cu_seqlens, this, tokens in [
            ([0, 2, 4], [2, 2], 4),  # each row is half padding
            ([0, 2, 4], [2, 2, 3], 4),
            ([0, 2, 4], [2, 2, 0], 6),
            ([0, 4, 8], [0, 3, 0], 8),  # the rows were never packed
            ([0, 3], [1], 3),
        ]:
            packed, this = np.arange(tokens, dtype=np.float32)[:, None], i32(this)
            self.check(
                rebuild_padding, packed, i32(cu_seqlens), this, 0 * this, this, None, None, 4, False
            )

    @on_backends("emulator")
    def test_one_launch_writes_each_byte_once(self):
        for offsets, size, syncs in [(None, None, 0), (OFFSETS, None, 1), (OFFSETS, 3, 0)]:
            with self.backend.emulator.counting() as counts:
                self.call(
                    rebuild_padding, PACKED, CU_SEQLENS, *LENGTHS, offsets, 4, num_tokens=size
                )
            self.assertEqual((counts["launches"], counts["syncs"]), (1, syncs))
            self.assertEqual(counts["stored_bytes"], 3 * 4)


class GetPaddingOffsetTest(OpTest):
    @on_backends()
    def test_worked_example(self):
        rest = [[0, 0, 0, 2, 2], [0, 3, 3, 5], [0, 3, 3, 5]]
        for count in (i64([5]), i32([[5]]), OnCpu(i64(5))):
            out = self.call(get_padding_offset, IDS, CUM_OFFSETS, count, THIS)
            self.assertEqual([a.tolist() for a in out], [[11, 12, 13, 21, 22], *rest])
        drafts = i64([[1, 1], [1, 1], [31, 32]])
        out = self.call(
            speculate_get_padding_offset, IDS, drafts, CUM_OFFSETS, i64([5]), THIS, ENCODER
        )
        self.assertEqual([a.tolist() for a in out], [[11, 12, 13, 31, 32], *rest])

    @on_backends()
    def test_random_batches(self):
        for (batch, width), layout in itertools.product([(1, 1), (6, 40), (1500, 5)], LAYOUTS):
            cu, this, _, encoder, _ = map(layout, ragged_batch(self.rng, batch, width))
            ids, drafts = (layout(self.rng.integers(1, 99, (batch + 1, n))) for n in (width, 3))
            index = layout(i32(np.cumsum(width - this))), i64([cu[-1] + 2]), this
            self.check(get_padding_offset, ids, *index)
            self.check(speculate_get_padding_offset, ids, drafts, *index, encoder)

    @on_backends("numpy")
    def test_long_prompts_split_between_threads(self):
        this = i32([60_000, 0, 1, 70_001])
        ids = self.rng.integers(1, 99, (4, 80_000))
        self.check(get_padding_offset, ids, i32(np.cumsum(80_000 - this)), i64([this.sum()]), this)

    @on_backends()
    def test_boundaries_come_from_the_offsets(self):
        out = self.check(get_padding_offset, IDS, i32([0, 4, 7]), i64([8]), THIS)
        self.assertEqual(out[2].tolist(), [0, 4, 4, 5])
        self.check(get_padding_offset, IDS, i32([2, 6, 8]), i64([4]), THIS)

    @on_backends()
    def test_empty_step(self):
        out = self.check(
            get_padding_offset, np.zeros((2, 3), "i8"), i32([3, 6]), i64([0]), i32([0, 0])
        )
        self.assertEqual(out[2].tolist(), [0, 0, 0])
        self.check(get_padding_offset, np.zeros((0, 3), "i8"), i32([]), i64([0]), i32([]))

    @on_backends()
    def test_contents_that_lead_outside(self):
        for message, index in [
            ("token_num is 4, but row 2 ends at token 5", (CUM_OFFSETS, i64([4]), THIS)),
            ("cum_offsets makes row 1 run from token 3 to -1", (i32([1, 9, 7]), i64([5]), THIS)),
            ("seq_lens_this_time is 5 in row 0", (CUM_OFFSETS, i64([5]), i32([5, 0, 2]))),
        ]:
            self.assert_refused(ValueError, message, get_padding_offset, IDS, *index)
            if self.backend.is_gpu:
                with self.assert_reported(message.split()[0]):
                    ids, *_ = self.call(get_padding_offset, IDS, *index)
                self.assertEqual(len(ids), index[1][0])
        negative = (CUM_OFFSETS, i64([-1]), THIS)
        self.assert_refused(
            ValueError, "token_num must be 0 to", get_padding_offset, IDS, *negative
        )

    @on_backends("emulator")
    def test_a_stated_size_needs_no_sync(self):
        emulator, arguments = self.backend.emulator, (IDS, CUM_OFFSETS, i64([5]), THIS)
        with emulator.counting() as counts, emulator.capturing():
            self.call(get_padding_offset, *arguments, num_tokens=5)
            self.assert_refused(ValueError, "CUDA graph", get_padding_offset, *arguments)
        self.assertEqual((counts["launches"], counts["syncs"]), (1, 0))
