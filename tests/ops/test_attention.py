import math

import numpy as np

from fastdeploy.ops.gpu import cached_attention
from tests.ops.sequence_ops import SLOTS, SequenceOpTests, sequences
from tests.parity import FLOATS, OpTest, f32, i32, on_backends


class CachedAttentionTest(SequenceOpTests, OpTest):
    op = staticmethod(cached_attention)
    packed, states, states_are_copies = ("q", "k", "v"), ("key_cache", "value_cache"), True
    sizes = tuple(
        {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "capacity": 19}
        for heads, kv_heads, head_size in [
            (1, 1, 1),
            (4, 4, 3),
            (6, 2, 64),
            (1, 1, 80),
            (2, 1, 128),
            (1, 1, 255),
            (1, 1, 256),
        ]
    )
    real_size = {"heads": 9, "kv_heads": 3, "head_size": 64}  # noqa: RUF012

    def make(self, tokens, dtype=np.float32, heads=2, kv_heads=1, head_size=16, capacity=160):
        return {
            "q": self.normal(tokens, heads, head_size, dtype=dtype),
            "k": self.normal(tokens, kv_heads, head_size, dtype=dtype),
            "v": self.normal(tokens, kv_heads, head_size, dtype=dtype),
            "key_cache": self.normal(SLOTS, kv_heads, capacity, head_size, dtype=dtype),
            "value_cache": self.normal(SLOTS, kv_heads, capacity, head_size, dtype=dtype),
        }

    @on_backends()
    def test_scales(self):
        for scale in [0.0, -0.3, 1]:
            self.check_op(self.mixed_batch() | {"scale": scale})

    @on_backends()
    def test_windows_and_soft_caps(self):
        for window, softcap in [(1, None), (7, None), (64, 0.5), (None, 2.0), (10**6, None)]:
            self.check_op(self.mixed_batch() | {"window": window, "softcap": softcap})

    @on_backends()
    def test_what_lies_before_a_window_is_not_used(self):
        for new, past, window in (1, 4000, 100), (1, 700, 1), (70, 600, 130):
            arguments = self.make(new, capacity=past + new) | sequences([new], [1], [past])
            expected = self.check_op(arguments | {"window": window})
            for name in self.states:
                arguments[name][:, :, : past + 1 - window] = np.nan
            self.assert_same(self.run_op(arguments | {"window": window})[0], expected)

    @on_backends()
    def test_scores_far_from_zero(self):
        arguments = self.make(3, heads=1, head_size=1) | sequences([3], [0], [130])
        arguments["q"] = f32([1, -1, 1e30]).reshape(3, 1, 1)
        arguments["key_cache"][:] = 5000 + self.rng.permutation(160)[:, None]
        arguments["k"][:] = 5003
        self.check_op(arguments)

    @on_backends()
    def test_the_last_slot_fills_to_its_end(self):
        for capacity in [1, 64, 67]:
            batch = sequences([1], [SLOTS - 1], [capacity - 1])
            self.check_op(self.make(1, capacity=capacity) | batch)

    @on_backends()
    def test_caches_stored_token_first(self):
        arguments = self.mixed_batch(heads=4, kv_heads=2)
        for name in self.states:
            arguments[name] = arguments[name].transpose(2, 0, 1, 3).copy().transpose(1, 2, 0, 3)
        self.check_op(arguments)

    @on_backends("emulator")
    def test_an_unchecked_overflow_counts_as_padding(self):
        arguments = self.make(2, capacity=8) | sequences([2], [0], [7])
        with self.assert_reported("past_lens"):
            out, caches = self.run_op(arguments)
        self.assertFalse(out.any())
        self.assert_same(list(caches.values()), [arguments[name] for name in caches])

    @on_backends("emulator")
    def test_decode_stores_only_the_new_token(self):
        arguments = self.make(1, capacity=128) | sequences([1], [0], [100])
        with self.backend.emulator.counting() as counts:
            self.run_op(arguments)
        self.assertEqual(counts["syncs"], 0)
        self.assertEqual(counts["stored_bytes"], sum(arguments[name].nbytes for name in "qkv"))

    @on_backends()
    def test_long_contexts_give_the_same_bits_alone_and_in_a_batch(self):
        """A GPU splits a token's keys over blocks in a small batch, and not in a large one."""
        for heads, head_size, past in [(1, 8, 4500), (3, 128, 300), (11, 136, 129)]:
            sizes = dict(heads=heads, head_size=head_size, capacity=past + 1)
            arguments = self.make(540, **sizes) | sequences([1, 2, 537], [1, 0, -1], [past, 127, 0])
            alone = self.rows(arguments, [0]) | sequences([1], [1], [past])
            self.assert_same(self.check_op(alone), self.check_op(arguments)[:1])

    @on_backends("emulator-hopper")
    def test_one_token_fills_an_h100_and_reads_its_keys_once(self):
        sizes = dict(heads=32, kv_heads=8, head_size=128, capacity=1)
        arguments = self.make(1, FLOATS[2], **sizes) | sequences([1], [0], [4095])
        arguments |= {name: np.zeros((1, 8, 4096, 128), FLOATS[2]) for name in self.states}
        with self.backend.emulator.counting() as counts:
            self.run_op(arguments)
        self.assertGreaterEqual(counts["blocks"], 132)
        # The rest is the merge, in which every column's thread reads its head's peaks and totals.
        self.assertLessEqual(counts["loaded_bytes"] / (2 * arguments["key_cache"].nbytes), 1.2)

    @on_backends()
    def test_bad_arguments(self):
        good = self.make(3, capacity=8) | sequences([3], [0], [0])
        cache = good["value_cache"]
        for error, name, value, message in [
            (ValueError, "q", self.normal(3, 2, 257), r"must have shape \[.*, 1 to 256\], got"),
            (ValueError, "q", self.normal(3, 0, 16), r"must have shape \[any, 1 or more, "),
            (ValueError, "k", self.normal(3, 3, 16), "has 3 heads, which must divide q's 2"),
            (ValueError, "v", self.normal(2, 1, 16), r"must have shape \[3, 1, 16\]"),
            (TypeError, "key_cache", cache.astype("f2"), "must have dtype float32, got float16"),
            (ValueError, "value_cache", cache[:, :, 1:], r"must have shape \[6, 1, 8, 16\]"),
            (ValueError, "past_lens", i32([6]), "is 6 in row 0, which adds 3, but .* 8 tokens"),
            (ValueError, "scale", math.nan, "must be finite"),
            (TypeError, "scale", "1", "must be a float, got str"),
        ]:
            self.assert_bad(error, f"{name} {message}", good | {name: value})

    @on_backends()
    def test_one_tensor_cannot_be_both_caches(self):
        arguments = {name: self.put(array) for name, array in self.mixed_batch().items()}
        with self.assertRaisesRegex(ValueError, "key_cache .* shares memory with value_cache"):
            cached_attention(**arguments | {"value_cache": arguments["key_cache"]})
