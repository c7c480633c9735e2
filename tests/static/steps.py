"""Steps that a compiler could get wrong. Each is a `Step`, and takes int32 [6]."""

import paddle

from fastdeploy.ops.gpu import (
    cached_attention,
    causal_conv1d,
    embedding_gather,
    gated_rms_norm,
    get_padding_offset,
    rebuild_padding,
    sample,
    sample_with_logprobs,
    selective_scan,
    update_inputs,
)


def increment(counts):
    """Adds 1 in place, which shows how many times it was done."""
    ones, zeros = paddle.ones_like(counts), paddle.zeros_like(counts)
    flags, ids = zeros.astype("bool"), zeros.astype("int64")
    busy, limit = paddle.zeros([1], "bool"), paddle.ones([1], "int64")
    update_inputs(flags, busy, ones, zeros, counts, ids.reshape([-1, 1]) + 1, limit, ids, flags)


class Step(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.table = self.create_parameter([64, 4])
        self.table.set_value(paddle.arange(256, dtype="float32").reshape([64, 4]))
        self.register_buffer("calls", paddle.zeros([6], "int32"))
        self.eval()

    def forward(self, counts):
        # Paddle 2 cannot load a program that uses none of its parameters.
        return self.run(counts), self.table.sum()


class TokenPath(Step):
    def run(self, counts):
        lengths = counts % 3
        ids = paddle.stack([counts, counts + 9], axis=1).astype("int64")
        padding = paddle.cumsum(2 - lengths).astype("int32")
        packed, _, boundaries, _ = get_padding_offset(ids, padding, lengths.sum(), lengths)
        hidden = embedding_gather(packed, self.table)
        return rebuild_padding(hidden * 2, boundaries, lengths, lengths * 0, lengths, None, 2)


class Draws(Step):
    """Each call, in each run, takes the next seed from Paddle's generator. None is merged."""

    def run(self, counts):
        logits = embedding_gather(counts, self.table).tile([1, 250]) * 0
        # The first has the longest wait for its input.
        first = sample(paddle.matmul(logits, paddle.ones([1000, 1000])))
        return first, sample(logits), sample(logits), sample_with_logprobs(logits, 1).ids


class DrawOfConstants(Step):
    def run(self, counts):
        return sample(paddle.zeros([6, 1000])), counts * 2


class EqualReadsAroundAWrite(Step):
    def run(self, counts):
        before, joined = counts * 2, paddle.concat([counts, counts])
        increment(counts)
        return before + 1, joined + 1, counts * 2 + 1, paddle.concat([counts, counts]) + 1


class WriteThatNoOutputUses(Step):
    def run(self, counts):
        result = counts * 2
        increment(counts)
        increment(counts)
        return result


class WriteToOneOfTwoEqualResults(Step):
    def run(self, counts):
        written, kept = counts * 2, counts * 2
        increment(written)
        return written * 100 + kept


class WriteToABuffer(Step):
    def run(self, counts):
        before = self.calls * 2
        increment(self.calls)
        return counts + before, counts + self.calls * 2


class WriteThroughSlices(Step):
    def run(self, counts):
        increment(counts[1:4])
        odd = counts[1:][::2]
        increment(odd)
        grid = paddle.stack([counts, counts], axis=1)
        increment(grid[:, 1])
        return counts * 2, odd * 2, grid * 2


class SlicesReadAfterWrites(Step):
    def run(self, counts):
        head, tail, kept = counts[:4], counts[2:], counts[:4].clone()
        inner, before = head[1:], head * 2
        increment(counts)
        middle = head * 2
        increment(tail)
        increment(inner[::2])
        return before, middle, head * 2, inner * 2, tail * 2, kept


class SliceReadInALoop(Step):
    def run(self, counts):
        head, total, left = counts[:2], paddle.zeros([2], "int32"), counts.max()
        while left > 0:
            total = total + head
            increment(counts)
            left -= 2
        return total, head * 2


class WriteAfterAnAssignment(Step):
    def run(self, counts):
        head = counts[:2]
        counts[5] = 0
        increment(counts)
        increment(counts[3:].detach())
        return head * 2, paddle.concat([counts, counts])


class WriteToTheChoiceOfABranch(Step):
    def run(self, counts):
        head = counts[:2]
        increment(counts if counts[0] == 0 else self.calls)
        return head * 2, counts * 2, self.calls * 2


class WriteInABranch(Step):
    def run(self, counts):
        if counts[0] == 0:
            increment(counts)
        return counts * 2


class WriteInALoop(Step):
    def run(self, counts):
        left = counts.max()
        while left > 0:
            increment(counts)
            left -= 2
        return counts * 2


class LayersWithState(Step):
    """The second call resumes from the states that the first one left."""

    def __init__(self):
        super().__init__()
        self.register_buffer("conv_state", paddle.zeros([1, 4, 3]))
        self.register_buffer("scan_state", paddle.zeros([1, 2, 2, 4]))
        self.register_buffer("keys", paddle.zeros([1, 2, 12, 2]))
        self.register_buffer("values", paddle.zeros([1, 2, 12, 2]))

    def run(self, counts):
        sequences = counts[:2] * 6, counts[:1], self.calls[:1] * 6
        increment(self.calls)
        x = embedding_gather(counts, self.table) / 64
        x = causal_conv1d(x, self.table[:4] / 16, None, self.conv_state, *sequences)
        heads, b, scalars = x.reshape([-1, 2, 2]), x.reshape([-1, 1, 4]), self.table[0, :2]
        y = selective_scan(
            heads, x[:, :2], -scalars, b, b, scalars, scalars, self.scan_state, *sequences
        )
        y = cached_attention(heads, heads, y, self.keys, self.values, *sequences)
        return gated_rms_norm(y.reshape([-1, 4]), x, self.table[1])


class WriteThroughAReshape(Step):
    def run(self, counts):
        increment(counts.reshape([-1, 1]))
        return counts * 2


class WriteToASliceFromABranch(Step):
    def run(self, counts):
        increment(counts[:3] if counts[0] == 0 else counts[3:])
        return counts * 2


class ReshapeReadAfterAWrite(Step):
    def run(self, counts):
        grid = counts.reshape([-1, 2])
        increment(counts[:2])
        return grid * 2


class UnusedLookup(Step):
    def run(self, counts):
        embedding_gather(counts, self.table)
        return counts * 2


class RowsTooLong(Step):
    def run(self, counts):
        return get_padding_offset(paddle.zeros([6, 2], "int64"), counts * 0, counts.sum(), counts)


PURE = [TokenPath, Draws, DrawOfConstants]
WRITING = [
    EqualReadsAroundAWrite,
    WriteThatNoOutputUses,
    WriteToOneOfTwoEqualResults,
    WriteToABuffer,
    WriteThroughSlices,
    SlicesReadAfterWrites,
    SliceReadInALoop,
    WriteAfterAnAssignment,
    WriteToTheChoiceOfABranch,
    WriteInABranch,
    WriteInALoop,
    LayersWithState,
]
