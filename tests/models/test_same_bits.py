"""On the CPU a sequence's logits are the same bits however they come to be computed."""

import numpy as np
import paddle
import pytest

from fastdeploy._binding import dlpack
from fastdeploy.models import InferenceParams, load_pretrained
from tests.backends import NumPy
from tests.models import oracle
from tests.models.packing import random_steps, run_packed
from tests.ops.test_linear import threads

# Wide enough for threads to share a product, and for a sum to have several runs.
OPTIONS = {
    "gpt2": {"n_embd": 72, "n_positions": 160},
    "llama": {"hidden_size": 282, "intermediate_size": 300, "head_dim": 24},
    "nemotron_h": {
        "hidden_size": 100,
        "intermediate_size": 300,
        "mamba_head_dim": 36,
        "ssm_state_size": 40,
    },
}
SEQUENCES = [np.random.default_rng(n).integers(0, oracle.VOCAB, n) for n in (150, 1, 37, 66, 9)]

pytestmark = pytest.mark.skipif(paddle.get_device() != "cpu", reason="is about the CPU")


@pytest.fixture(scope="module", params=OPTIONS)
def model(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("model"), request.param
    theirs = oracle.random_model(kind, **OPTIONS[kind])
    {"gpt2": theirs.float, "llama": theirs.bfloat16}.get(kind, theirs.half)().save_pretrained(
        folder
    )
    return load_pretrained(folder)


@pytest.fixture(scope="module")
def alone(model):
    with threads(1):
        logits = [run_packed(model, [sequence])[0] for sequence in SEQUENCES]
    assert all(np.isfinite(each).all() for each in logits)
    return logits


def test_in_any_batch(model, alone):
    for order in [0, 1, 2, 3, 4], [4, 2, 2, 1], [3, 0]:
        together = run_packed(model, [SEQUENCES[i] for i in order])
        np.testing.assert_equal(together, [alone[i] for i in order])


@pytest.mark.parametrize(
    ("most", "block_size"), [(1, None), (5, 1), (20, 16), (90, None), (90, 64)]
)
def test_in_any_steps_paged_or_not(model, alone, most, block_size):
    steps = random_steps(SEQUENCES, most)
    np.testing.assert_equal(run_packed(model, SEQUENCES, steps, block_size), alone)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_on_any_number_of_threads(model, alone, count):
    with threads(count):
        np.testing.assert_equal(run_packed(model, SEQUENCES), alone)
        np.testing.assert_equal(run_packed(model, SEQUENCES, random_steps(SEQUENCES, 30)), alone)


def test_through_the_padded_interface(model, alone):
    logits = model(paddle.to_tensor(np.stack([SEQUENCES[0][:37], SEQUENCES[2]])))
    np.testing.assert_equal(list(logits.numpy()), [alone[0][:37], alone[2]])


def test_with_drafts_that_are_partly_rejected(model, alone):
    """Each call checks four drafts. The wrong ones stay in the cache, for the next to overwrite."""
    if not model.can_rewind:
        pytest.skip("a Mamba state cannot go back")
    sequence, params, done = SEQUENCES[0], InferenceParams(1, 160), 0
    rng = np.random.default_rng(0)
    while done < len(sequence):
        ids, kept = sequence[done : done + 5].copy(), int(rng.integers(1, 6))
        ids[kept:] = (ids[kept:] + 1) % oracle.VOCAB
        params.sequence_len_offset = done
        logits = model(paddle.to_tensor(ids[None]), inference_params=params).numpy()
        np.testing.assert_equal(logits[0, :kept], alone[0][done : done + kept])
        done += kept


@pytest.mark.parametrize("count", [1, 3])
def test_log_probabilities_too(model, count):
    ids = paddle.to_tensor(SEQUENCES[0].reshape(3, 50))
    with threads(1):
        expected = [model(row[None, :-1], labels=row[None, 1:]).numpy()[0] for row in ids]
    params, parts = InferenceParams(3, 49), []
    with threads(count):
        for start, end in (0, 40), (40, 41), (41, 49):
            params.sequence_len_offset, labels = start, ids[:, start + 1 : end + 1]
            parts.append(model(ids[:, start:end], labels=labels, inference_params=params).numpy())
    assert np.all(np.array(expected) > 0)
    np.testing.assert_equal(list(np.hstack(parts)), expected)


@pytest.mark.skipif("avx512" not in dlpack.supported_isas(), reason="this CPU has no AVX-512")
def test_with_avx2_and_with_avx512(model):
    results = []
    for isa in "avx2", "avx512":
        with NumPy(isa).active():
            results.append(run_packed(model, SEQUENCES))
    np.testing.assert_equal(*results)
