"""dtype="bfloat16" on the CPU, by each processor's products that this one has or stands in for."""

import numpy as np
import pytest

from fastdeploy import LLM, SamplingParams
from fastdeploy._binding import dlpack
from fastdeploy.devices import find_device
from fastdeploy.network._stored import matrix_of
from tests.backends import BFLOAT16, NumPy
from tests.models import oracle
from tests.ops.test_quantized import STAND_INS

FORMS = [*STAND_INS, *{"avx512-bf16", "amx"}.intersection(dlpack.supported_isas())]
PROMPTS = [np.random.default_rng(n).integers(3, oracle.VOCAB, n).tolist() for n in (40, 2, 9)]


@pytest.fixture(params=sorted(FORMS))
def form(request):
    with NumPy(request.param).active():
        yield


def test_a_product_rounds_both_sides_and_sums_in_float32(form):
    rng = np.random.default_rng(0)
    for rows, inputs, outputs in (1, 1, 1), (17, 71, 33), (33, 64, 5), (150, 33, 70):
        x, weight = (rng.normal(size=(n, inputs)).astype(np.float32) for n in (rows, outputs))
        matrix = matrix_of(weight, find_device("numpy"), "bfloat16")
        rounded_x, rounded = (each.astype(BFLOAT16).astype(np.float64) for each in (x, weight))
        product = matrix.multiply(x)
        np.testing.assert_allclose(product, rounded_x @ rounded.T, rtol=0, atol=1e-5)
        np.testing.assert_array_equal(matrix.multiply(x[-1:]), product[-1:])
        np.testing.assert_array_equal(matrix.look_up(np.arange(outputs), 0), rounded)
        np.testing.assert_array_equal(matrix.read().astype(np.float64), rounded)


def test_a_processor_without_the_products_refuses():
    matrix = matrix_of(np.ones((2, 2), np.float32), find_device("numpy"), "bfloat16")
    with NumPy("portable").active(), pytest.raises(ValueError, match="with bfloat16 products"):
        matrix.multiply(np.ones((1, 2), np.float32))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_model_is_near_float32_and_has_the_same_bits_in_any_batch(form, kind, tmp_path):
    oracle.random_model(kind).save_pretrained(tmp_path)

    def scores(prompts, **options):
        llm = LLM(tmp_path, framework="numpy", **options)
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
        return [each.logprob for result in results for each in result.prompt_logprobs[1:]]

    together = scores(PROMPTS, dtype="bfloat16")
    assert together == scores(PROMPTS, dtype="bfloat16", max_num_seqs=1, max_num_batched_tokens=7)
    assert 1e-4 < np.median(np.abs(np.subtract(together, scores(PROMPTS)))) < 0.05


def test_ernies_router_is_not_rounded(form, tmp_path):
    theirs = oracle.random_model("ernie4_5_moe", moe_num_experts=7, moe_intermediate_size=19)
    theirs.save_pretrained(tmp_path)
    ours = LLM(tmp_path, dtype="bfloat16").model.decoder.layers[1].moe.router.weight
    np.testing.assert_array_equal(ours.numpy(), theirs.model.layers[1].mlp.gate.weight)


@pytest.mark.parametrize("quantization", [None, "wint4"])
def test_a_model_is_saved(form, quantization, tmp_path):
    oracle.random_model("mixtral", tie_word_embeddings=True).save_pretrained(tmp_path)
    options = {"framework": "numpy", "dtype": "bfloat16", "quantization": quantization}
    params = SamplingParams(max_tokens=2, seed=0, prompt_logprobs=0)
    (llm := LLM(tmp_path, **options)).save_pretrained(tmp_path / "saved")
    saved = LLM(tmp_path / "saved", **options)
    assert saved.generate(PROMPTS, params) == llm.generate(PROMPTS, params)
