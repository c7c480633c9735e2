"""`cached_attention` with `block_tables`."""

import itertools

import numpy as np

from fastdeploy import reference
from fastdeploy.ops.gpu import cached_attention
from tests.ops.sequence_ops import sequences, tolerance
from tests.parity import FLOATS, LAYOUTS, OpTest, i32, on_backends, on_kernels

CACHES = "key_cache", "value_cache"


def by_slot(arguments):
    """The same call on caches in which each slot's blocks lie end to end."""
    plain = dict(arguments)
    tables = plain.pop("block_tables")
    for name in CACHES:
        blocks = plain[name][tables].swapaxes(1, 2)
        plain[name] = blocks.reshape(*blocks.shape[:2], -1, blocks.shape[-1])
    return plain


class PagedCalls:
    def make(self, lengths, past_lens, block_size, dtype=np.float32, sizes=(4, 2, 16)):
        """Each sequence has the slot of its row from the end. One block belongs to nobody."""
        heads, kv_heads, head_size = sizes
        count, width = len(lengths), -(-max(np.add(lengths, past_lens)) // block_size)
        shapes = {"q": (sum(lengths), heads, head_size)}
        shapes |= dict.fromkeys("kv", (sum(lengths), kv_heads, head_size))
        shapes |= dict.fromkeys(CACHES, (count * width + 1, kv_heads, block_size, head_size))
        tables = self.rng.permutation(count * width + 1)[1:].reshape(count, width)
        return (
            {name: self.rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
            | sequences(lengths, range(count)[::-1], past_lens)
            | {"block_tables": i32(tables)}
        )

    def run_op(self, arguments):
        placed = {name: self.put(value) for name, value in arguments.items()}
        return self.get(cached_attention(**placed)), {n: self.get(placed[n]) for n in CACHES}

    def check_op(self, arguments):
        theirs = arguments | {name: arguments[name].copy() for name in CACHES}
        expected = reference.cached_attention(**theirs)
        out, caches = self.run_op(arguments)
        self.assert_same(out, expected, narrowed=arguments["q"].dtype, **tolerance(out.dtype))
        self.assert_same(list(caches.values()), [theirs[name] for name in CACHES])
        return out


class PagedAttentionTest(PagedCalls, OpTest):
    @on_backends()
    def test_dtypes_and_layouts(self):
        for dtype, layout in itertools.product(FLOATS, LAYOUTS):
            arguments = self.make([1, 0, 9, 2], [8, 0, 0, 3], 4, dtype)
            self.check_op({name: layout(array) for name, array in arguments.items()})

    @on_kernels
    def test_any_block_size_gives_the_bits_of_whole_slots(self):
        shapes = itertools.cycle([(4, 2, 16), (3, 1, 64), (1, 1, 5), (2, 2, 136)])
        for block_size, sizes in zip([1, 2, 8, 16, 32, 64, 256], shapes, strict=False):
            with self.subTest(block_size=block_size):
                arguments = self.make([1, 21, 1, 3], [300, 55, 63, 0], block_size, sizes=sizes)
                self.assert_same(self.check_op(arguments), self.run_op(by_slot(arguments))[0])

    @on_kernels
    def test_sequences_share_the_blocks_that_they_only_read(self):
        arguments = self.make([1, 5, 2], [8, 8, 13], 4)
        arguments["block_tables"][:, :2] = arguments["block_tables"][0, :2]
        self.check_op(arguments)

    @on_kernels
    def test_what_a_sequence_has_not_reached_is_not_read(self):
        arguments = self.make([2, 1], [3, 20], 4)
        expected, tables = self.check_op(arguments), arguments["block_tables"]
        for name in CACHES:
            arguments[name][tables[1, 1:]] = arguments[name][tables[0, 5], :, :] = np.nan
            arguments[name][np.setdiff1d(range(len(arguments[name])), tables)] = np.nan
        tables[1, 2:] = [-1, 2**31 - 1, -(2**31), tables[0, 5]]
        self.assert_same(self.run_op(arguments)[0], expected)

    @on_backends()
    def test_bad_arguments(self):
        good = self.make([2, 1], [3, 4], 4) | {"block_tables": i32([[0, 1], [2, 3]])}
        odd = {name: good[name][:, :, :3] for name in CACHES}
        none = {name: good[name][:0] for name in CACHES}
        for change, message in [
            (odd, "key_cache must have blocks whose size is a power of two, got 5 of 3"),
            (none, "key_cache must have blocks"),
            ({"past_lens": i32([7, 4])}, "past_lens is 7 in row 0, which adds 2, but .* 8 tokens"),
            ({"slots": i32([2, 0])}, "slots is 2 in row 0, but block_tables has 2"),
            ({"block_tables": i32([[0, 5], [2, 3]])}, "block_tables is 5 in row 0, but .* 5 bl"),
            ({"block_tables": i32([[0, 1], [-1, 3]])}, "block_tables is -1 in row 1"),
            ({"block_tables": i32([[0, 1], [2, 1]])}, "block_tables gives block 1 to row"),
            ({"block_tables": i32([[2, 1], [2, 3]])}, "block_tables gives block 2 to row 0"),
            ({"block_tables": i32([[], []])}, r"block_tables must have shape \[any, 1 or more\]"),
        ]:
            self.assert_refused(ValueError, message, cached_attention, **good | change)
        wide = good | {"block_tables": good["block_tables"].astype(np.int64)}
        self.assert_refused(TypeError, "must have dtype int32", cached_attention, **wide)

    @on_backends("emulator", "paddle-gpu", "torch-gpu")
    def test_an_unchecked_entry_counts_as_the_nearest_block_and_is_reported(self):
        arguments = self.make([2], [7], 4)
        expected = self.check_op(arguments | {"block_tables": i32([[0, 1, 3]])})
        for wild in [-(2**31), 1, 3], [0, 1, 2**31 - 1]:
            with self.assert_reported("block_tables"):
                out, _ = self.run_op(arguments | {"block_tables": i32([wild])})
            self.assert_same(out, expected)
