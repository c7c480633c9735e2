"""The step in static/released.json.gz and pytorch/released.pt2.gz.

Those were exported at d0975d8. They stand for the files that users hold, so never export them anew.
"""

import numpy as np

from fastdeploy.ops.gpu import cached_attention, sample, sample_with_logprobs, verify_drafts

OPS = [
    *("cached_attention", "paged_attention", "sample", "sample_from_buffer"),
    *("processed_logprobs_from_buffer", "verify_drafts_from_buffer"),
]


def inputs():
    """The tokens, two caches, and a row of integers."""
    x = np.sin(np.arange(16, dtype=np.float32)).reshape(2, 1, 8)
    return [x, *(np.zeros((2, 1, 2, 8), np.float32) for _ in range(2)), np.int32([[0, 2, 1, 1]])]


def step(x, keys, values, row):
    sequences = row[0, :2], row[0, :1], row[0, :1]
    x = cached_attention(x, x, x, keys, values, *sequences)
    x = cached_attention(x, x, x, keys, values, *sequences, block_tables=row[:, 2:])
    logits = x[:, 0]
    options = dict(seed=7, token_ids=row, prompt_lens=1, output_lens=2, repetition_penalty=2.0)
    drawn = sample_with_logprobs(logits[:1], 2, processed=True, **options)
    verified = verify_drafts(logits, row[:, :1], row[0, 1:2], **options)
    return sample(logits, seed=7), drawn.ids, drawn.top_logprobs, verified.ids


def check(program, to_tensor):
    """The program gives what today's ops give, and writes the same caches."""
    arrays, tensors = inputs(), [to_tensor(array) for array in inputs()]
    actual = [tensor.numpy() for tensor in [*program(*tensors), *tensors]]
    np.testing.assert_equal(actual, [*step(*arrays), *arrays])
    assert [actual[at].tolist() for at in (0, 1, 3)] == [[2, 5], [2], [[2, -1]]]  # as at d0975d8
