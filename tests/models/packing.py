"""Runs sequences through a model's packed interface, as the engine does."""

import itertools

import numpy as np
import paddle

from fastdeploy.network import Step


def run_packed(model, sequences, steps=None, block_size=None):
    """This rank's logits for each sequence. A step lists how many tokens each sequence adds.

    With `block_size` the cache is paged, and its blocks are dealt out in a shuffled order.
    """
    count, longest = len(sequences), max(map(len, sequences))
    caches, tables = model.new_caches(count, longest), None
    if block_size:
        blocks = count * -(-longest // block_size)
        caches = model.new_caches(count, block_size, blocks)
        tables = _int32(np.random.default_rng(0).permutation(blocks).reshape(count, -1))
    for tensor in itertools.chain(*caches.values()):
        tensor.set_value(np.full(tensor.shape, np.nan, np.float32))

    done, logits = [0] * count, [[] for _ in sequences]
    for lengths in steps or [list(map(len, sequences))]:
        spans = {slot: range(done[slot], done[slot] + n) for slot, n in enumerate(lengths) if n}
        ends = np.cumsum([len(span) for span in spans.values()])
        step = Step(
            positions=_int32([position for span in spans.values() for position in span]),
            cu_seqlens=_int32([0, *ends]),
            slots=_int32(list(spans)),
            past_lens=_int32([span.start for span in spans.values()]),
            device=model.device,
            caches=caches,
            block_tables=tables,
        )
        ids = _int32([sequences[slot][at] for slot, span in spans.items() for at in span])
        rows = model.logits(model.hidden_states(ids, step)).numpy()
        for (slot, span), part in zip(spans.items(), np.split(rows, ends[:-1]), strict=True):
            logits[slot].append(part)
            done[slot] = span.stop
    return [np.concatenate(parts) for parts in logits]


def random_steps(sequences, most, seed=0):
    """Cuts the sequences into steps of up to `most` tokens each, with some left out of each."""
    rng, left, steps = np.random.default_rng(seed), np.array(list(map(len, sequences))), []
    while left.any():
        lengths = np.minimum(rng.integers(0, most + 1, len(left)), left)
        if lengths.any():
            steps.append(lengths.tolist())
        left -= lengths
    return steps


def _int32(values):
    return paddle.to_tensor(np.array(values, np.int32))
