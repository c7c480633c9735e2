"""`cached_attention` in the dtypes and head sizes that a GPU gives to its tensor cores."""

import itertools
import os
from unittest import mock

import numpy as np

from tests.ops.sequence_ops import sequences
from tests.ops.test_paged_attention import CACHES, PagedCalls, by_slot
from tests.parity import FLOATS, LAYOUTS, OpTest, i32, i64, on_backends

FLOAT16, BFLOAT16 = FLOATS[1:]

on_gpus = on_backends("emulator", "paddle-gpu", "torch-gpu")
on_large_gpus = on_backends("emulator-hopper", "paddle-gpu", "torch-gpu")


def spoil_unwritten(arguments):
    """Puts NaN wherever a paged cache holds no earlier token."""
    blocks, _, block_size, _ = arguments["key_cache"].shape
    is_unwritten = np.ones((blocks, block_size), bool)
    for slot, past in zip(arguments["slots"], arguments["past_lens"], strict=True):
        pages, rows = np.divmod(np.arange(past), block_size)
        is_unwritten[arguments["block_tables"][slot, pages], rows] = False
    for name in CACHES:
        arguments[name].swapaxes(1, 2)[is_unwritten] = np.nan
    return arguments


def part_of(arguments, begin, end):
    """A call for some of the tokens of one sequence."""
    past = arguments["past_lens"][0] + begin
    tokens = {name: arguments[name][begin:end] for name in "qkv"}
    return arguments | tokens | sequences([end - begin], arguments["slots"], [past])


class TensorCoreAttentionTest(PagedCalls, OpTest):
    def counts_of(self, arguments):
        with self.backend.emulator.counting() as counts:
            self.run_op(arguments)
        return counts

    @on_large_gpus
    def test_every_head_size_in_a_mixed_batch(self):
        """A decode, an empty sequence, a prefill, drafts across a share's end, and padding."""
        for head_size, dtype in itertools.product([64, 96, 128, 256], FLOATS[1:]):
            with self.subTest(head_size=head_size, dtype=dtype.name):
                arguments = self.make(
                    [1, 0, 25, 3, 2], [40, 0, 0, 126, 0], 16, dtype, (3, 1, head_size)
                )
                spoil_unwritten(arguments)["slots"][4] = -1
                out = self.check_op(arguments)
                self.assert_same(self.run_op(by_slot(arguments))[0], out)

    @on_gpus
    def test_group_sizes_and_block_sizes(self):
        for heads, kv_heads, block_size in (2, 2, 1), (14, 2, 4), (33, 1, 64), (70, 1, 2):
            lengths = [150 // heads, 1]
            self.check_op(self.make(lengths, [3, 31], block_size, BFLOAT16, (heads, kv_heads, 64)))

    @on_large_gpus
    def test_windows_and_soft_caps(self):
        """Alone, a token's shares are split over blocks, some of which lie outside its window."""
        for new, past, window, softcap in (
            (1, 4300, 300, None),
            (40, 150, 33, 2.0),
            (3, 64, 1, None),
        ):
            arguments = by_slot(self.make([new], [past], 16, FLOAT16, (2, 1, 64)))
            arguments |= {"window": window, "softcap": softcap}
            for name in CACHES:
                arguments[name][:, :, : past + 1 - window] = np.nan
            out = self.check_op(arguments)
            self.assertTrue(np.isfinite(out).all())
            self.assert_same(self.run_op(part_of(arguments, 0, 1))[0], out[:1])

    @on_backends("emulator-small")
    def test_a_block_that_takes_every_share_skips_those_before_a_window(self):
        arguments = self.make([70], [4300], 16, FLOAT16, (2, 1, 64)) | {"window": 100}
        self.check_op(arguments)
        self.assertLess(self.counts_of(arguments)["loaded_bytes"], arguments["key_cache"].nbytes)

    @on_gpus
    def test_a_nan_that_has_left_the_window_reaches_nothing(self):
        arguments = self.make([9], [40], 16, FLOAT16, (2, 1, 64)) | {"window": 30}
        expected = self.check_op(arguments := by_slot(arguments))
        arguments["value_cache"][:, :, 13] = np.nan
        out = self.run_op(arguments)[0]
        self.assertTrue(np.isnan(out[:3]).all())
        self.assert_same(out[3:], expected[3:])

    @on_gpus
    def test_no_layout_changes_a_bit(self):
        arguments = spoil_unwritten(self.make([1, 9], [33, 2], 4, FLOAT16, (4, 2, 64)))
        expected = self.check_op(arguments)
        for layout, name in zip(itertools.cycle(LAYOUTS[1:]), [*"qkv", *CACHES]):
            self.assert_same(self.check_op(arguments | {name: layout(arguments[name])}), expected)

    @on_large_gpus
    def test_scales_and_scores_far_from_zero(self):
        arguments = self.make([2], [130], 16, BFLOAT16, (1, 1, 64))
        for scale in 0.0, -0.3, 1e30:
            self.check_op(arguments | {"scale": scale})

    @on_gpus
    def test_chunks_and_decode_give_the_bits_of_a_prefill(self):
        arguments = spoil_unwritten(self.make([45], [100], 8, FLOAT16, (3, 1, 64)))
        whole = self.check_op(arguments)
        for begin, end in itertools.pairwise([0, 1, 4, 27, 28, 29, 45]):
            out, caches = self.run_op(part_of(arguments, begin, end))
            arguments |= caches
            self.assert_same(out, whole[begin:end])

    @on_large_gpus
    def test_a_long_context_gives_the_same_bits_however_it_is_split(self):
        """Its keys go to 32 blocks, to 4, and to one. Two of its shares have a second segment."""
        arguments = self.make([2], [4300], 64, FLOAT16, (8, 1, 64))
        alone = self.check_op(arguments)
        for idle in 130, 300:
            batch = sequences([2] + [0] * idle, [0] + [-1] * idle, [4300] + [0] * idle)
            self.assert_same(self.run_op(arguments | batch)[0], alone)

    @on_gpus
    def test_what_is_not_finite_reaches_no_earlier_token_or_other_column(self):
        arguments = self.make([9], [27], 4, BFLOAT16, (2, 1, 64))
        clean = self.run_op(arguments)[0]
        for name, value in ("k", np.nan), ("v", np.nan), ("v", np.inf):
            spoiled = arguments | {name: arguments[name].copy()}
            spoiled[name][3, 0, 43] = value
            expected = clean.copy()
            expected[3:, :, 43 if name == "v" else slice(None)] = np.nan
            out, caches = self.run_op(spoiled)
            np.testing.assert_array_equal(out.astype("f4"), expected.astype("f4"))
            self.assert_same(self.run_op(part_of(spoiled, 8, 9) | caches)[0], out[8:])

    @on_gpus
    def test_rows_outside_every_sequence_give_zeros(self):
        arguments = self.make([90], [200], 16, BFLOAT16, (2, 1, 64))
        out = self.check_op(arguments | {"cu_seqlens": i32([40, 42])})
        self.assertEqual(np.unique(out.nonzero()[0]).tolist(), [40, 41])

    @on_backends("emulator")
    def test_any_contents_stay_inside_the_tensors(self):
        """The emulator raises on a stray access. No table names block 0, so it must not change."""
        arguments = self.make([10] * 4, [130] * 4, 32, BFLOAT16, (2, 1, 64))
        arguments["block_tables"] = np.maximum(arguments["block_tables"], 1)
        values = [-(2**63), -1, 0, 0, 1, 2, 3, 33, 39, 40, 41, 2**31, 2**63 - 1]
        for _ in range(12):
            offsets, slots, past_lens = self.rng.choice(i64(values), (3, 5))
            batch = {"cu_seqlens": offsets, "slots": slots[1:], "past_lens": past_lens[1:]}
            for name, cache in self.run_op(arguments | batch)[1].items():
                self.assert_same(cache[0], arguments[name][0], name)
            self.assertIn("bad value", self.take_report())

    @on_backends("emulator-hopper")
    def test_no_sync_and_no_bank_conflict(self):
        for head_size in 64, 96, 128, 256:
            with self.backend.emulator.capturing():
                counts = self.counts_of(self.make([5], [3], 8, BFLOAT16, (8, 1, head_size)))
            self.assertGreater(counts["products"], 0)
            self.assertEqual((counts["syncs"], counts["bank_conflicts"]), (0, 0))

    @on_backends("emulator-hopper")
    def test_a_groups_heads_and_drafts_share_one_tile(self):
        one, many = (
            self.counts_of(by_slot(self.make([tokens], [120], 128, BFLOAT16, (heads, 1, 128))))
            for tokens, heads in [(1, 1), (4, 4)]
        )
        self.assertEqual(many["products"], one["products"])
        self.assertLess(many["loaded_bytes"], 1.15 * one["loaded_bytes"])

    @on_backends("emulator-hopper")
    def test_the_setting_gives_the_plain_kernel(self):
        arguments = self.make([3], [5], 4, BFLOAT16, (2, 1, 64))
        with mock.patch.dict(os.environ, FASTDEPLOY_PLAIN_KERNELS="1"):
            self.assertEqual(self.counts_of(arguments)["products"], 0)
            self.check_op(arguments)
