"""Whole models on the CUDA kernels, in the emulator."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from fastdeploy import LLM, SamplingParams
from fastdeploy._binding.program import record
from fastdeploy.devices import _ranks
from fastdeploy.engine._batch import pack
from fastdeploy.network import Model, _mixer
from fastdeploy.ops.gpu import rebuild_padding
from tests.emulator import arrays
from tests.emulator.arrays import EmulatedArray
from tests.emulator.device import EmulatedDevice, emulated_llm
from tests.engine.test_engine import finish
from tests.engine.test_generate import LONG, MIXED, PROMPTS, steps_of_runner, tokens
from tests.engine.test_options import SCHEMA
from tests.models import oracle

SHORT = replace(LONG, max_tokens=4)
IDS = np.random.default_rng(0).integers(1, 260, 200).tolist()
# Of a log-probability. bfloat16 keeps 8 bits, and these logits reach about 8.
TOLERANCES = {"float32": 1e-4, "float16": 0.03, "bfloat16": 0.25}

every_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def scores_of(result):
    return [each.logprob for each in result.prompt_logprobs[1:] + result.outputs.logprobs]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mamba2", "nemotron_h"])
def test_log_probabilities_are_the_cpus(kind, dtype, folder_of):
    """The prompt takes the framework's product and then ours, and the rest goes through graphs."""
    llm = emulated_llm(folder_of(kind), dtype=dtype, max_num_batched_tokens=66)
    (result,) = llm.generate(IDS[:72], replace(SHORT, logprobs=1, prompt_logprobs=0))
    (expected,) = LLM(folder_of(kind), framework="numpy").generate(
        IDS[:72] + result.outputs.token_ids,
        SamplingParams(prompt_logprobs=0, max_tokens=0, logprobs=0),
    )
    np.testing.assert_allclose(scores_of(result), scores_of(expected), 0, TOLERANCES[dtype])


def test_only_a_long_step_scans_in_chunks(folder_of, monkeypatch):
    monkeypatch.setattr(_mixer, "_CHUNK_SIZE", 16)
    monkeypatch.setattr(_mixer, "selective_scan", scan := mock.Mock(wraps=_mixer.selective_scan))
    params = replace(SHORT, max_tokens=2, logprobs=1, prompt_logprobs=0)
    (result,) = emulated_llm(folder_of("mamba2"), dtype="float32").generate(IDS[:70], params)
    asked = {(call.args[0].shape[0], call.kwargs["chunk_size"]) for call in scan.call_args_list}
    assert {(rows, size) for rows, size in asked if size} == {(70, 16)} and len(asked) > 1
    (expected,) = LLM(folder_of("mamba2"), framework="numpy").generate(IDS[:70], params)
    np.testing.assert_allclose(scores_of(result), scores_of(expected), 0, TOLERANCES["float32"])


def test_attention_on_tensor_cores_follows_the_lengths_in_a_graph(tmp_path):
    """The sequence grows past a tile of 32 keys after the graph was captured."""
    oracle.random_model("llama", head_dim=64).save_pretrained(tmp_path)
    params = replace(LONG, max_tokens=6, logprobs=0, prompt_logprobs=0)
    with arrays.counting() as counts:
        (result,) = emulated_llm(tmp_path, "small", dtype="float16").generate(IDS[:29], params)
    (expected,) = LLM(tmp_path, framework="numpy").generate(
        IDS[:29] + result.outputs.token_ids, replace(params, max_tokens=0)
    )
    np.testing.assert_allclose(scores_of(result), scores_of(expected), 0, TOLERANCES["float16"])
    assert counts["graph_launches"] == 4


@pytest.mark.parametrize("kind", ["gpt2", "nemotron_h"])
def test_every_option_gives_the_cpus_tokens(kind, folder_of):
    params = [replace(each, max_tokens=5, min_tokens=min(each.min_tokens, 3)) for each in MIXED]
    params[3] = replace(SHORT, json_schema=SCHEMA, bad_words="zz", no_repeat_ngram_size=3)
    expected = LLM(folder_of(kind), framework="numpy").generate(PROMPTS, params)
    assert emulated_llm(folder_of(kind), "small").generate(PROMPTS, params) == expected


@pytest.mark.parametrize("kind", ["llama", "nemotron_h"])
def test_batch_invariant_gives_a_request_the_same_bits_in_any_step(kind, folder_of):
    """A prompt in short steps alone, and then in one step of over 64 rows beside another."""
    params = replace(SHORT, max_tokens=2, logprobs=1, prompt_logprobs=0)
    llm = emulated_llm(
        folder_of(kind), "small", dtype="bfloat16", batch_invariant=True, max_num_batched_tokens=16
    )
    alone, llm.max_num_batched_tokens = llm.generate(IDS[:30], params), 512
    with mock.patch.object(EmulatedDevice, "multiply_on_gpu", side_effect=LookupError):
        assert llm.generate([IDS[:30], IDS[30:70]], params)[:1] == alone
        llm.batch_invariant = False
        with pytest.raises(LookupError):
            llm.generate([IDS[:30], IDS[30:70]], params)


def test_batch_invariant_refuses_layers_that_it_cannot_vouch_for(folder_of):
    llm = emulated_llm(folder_of("llama"), "small", batch_invariant=True)
    with (
        mock.patch.object(Model, "is_fixed", False),
        pytest.raises(ValueError, match="batch_invariant needs one process, and a model with no"),
    ):
        llm.generate("a", SHORT)


@every_dtype
def test_a_prefix_is_reused(dtype, folder_of):
    llm, params = (
        emulated_llm(folder_of("llama"), "small", dtype=dtype),
        replace(SHORT, max_tokens=2),
    )
    with steps_of_runner() as steps:
        (first,), (second,) = llm.generate(IDS, replace(params, n=8)), llm.generate(IDS, params)
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 192)
    assert second.outputs == first.outputs and sum(step.tokens for step in steps) < 300


@every_dtype
@pytest.mark.parametrize("draft_kind", [None, "gpt2"])
def test_drafts_change_nothing(draft_kind, dtype, folder_of):
    prompts, params = ["abcabc", "b"], replace(LONG, regex="(abc){9}", max_tokens=14, logprobs=1)
    draft = draft_kind and folder_of(draft_kind)
    llm = emulated_llm(
        folder_of("llama"), "small", dtype=dtype, draft_model=draft, num_draft_tokens=0
    )
    expected, llm.num_draft_tokens = llm.generate(prompts, params), 2
    with arrays.counting() as counts:
        news = list(llm.stream(prompts, params))
    assert {item.index: item.result for item in news if item.result} == dict(enumerate(expected))
    assert max(len(item.token_ids) for item in news) > 1 and counts["graph_launches"]


@every_dtype
@pytest.mark.parametrize("kind", ["gpt2", "nemotron_h"])
def test_graphs_give_the_eager_results_while_requests_come_and_go(kind, dtype, folder_of):
    """In a cache so tight that some are set aside."""
    limits = {"max_num_seqs": 3, "num_cache_tokens": 64, "max_num_batched_tokens": 16}
    llm = emulated_llm(folder_of(kind), "small", dtype=dtype, **limits)
    extras = [{}, {"json_schema": SCHEMA}, {"repetition_penalty": 1.5}, {"top_k": 3, "n": 2}]

    def serve():
        rng, engine, results, set_aside = random.Random(1), llm.engine(), {}, 0
        for step in range(16):
            if step % 3 == 0:
                params = replace(LONG, max_tokens=9, logprobs=0, **extras[step // 3 % 4])
                last = engine.add_request(IDS[step : step + rng.randint(11, 14)], params)
            if step == 14:
                engine.abort(last)
            before = list(engine._loop.scheduler.running)
            results |= {item.request_id: item.result for item in engine.step() if item.result}
            running = engine._loop.scheduler.running
            set_aside += sum(not each.finish_reason and each not in running for each in before)
        assert set_aside
        return results | finish(engine)

    with arrays.counting() as replayed:
        results = serve()
    llm.enforce_eager = True
    with arrays.counting() as eager:
        assert serve() == results and len(results) == 6
    assert replayed["graph_launches"] > 3 and not eager["graph_launches"]


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("kind", ["llama", "nemotron_h"])
def test_a_steady_step_is_one_graph_and_one_sync(kind, batch, folder_of):
    engine = emulated_llm(folder_of(kind), dtype="bfloat16", max_num_seqs=16).engine()
    for number in range(batch):
        engine.add_request([number], replace(LONG, top_k=5 + number, top_p=0.9))
    engine.step(), engine.step()
    for _ in range(2):
        with arrays.counting() as counts:
            assert len(engine.step()) == batch
        wanted = {"graph_launches": 1, "syncs": 1, "copies": 2, "launches": 0, "allocations": 0}
        assert {name: counts[name] for name in wanted} == wanted


def test_a_top_k_that_all_share_is_a_number_and_has_its_own_graph(tmp_path):
    """The vocabulary is wide enough for the kernel that takes only a number."""
    oracle.random_model("llama", vocab_size=2200, num_hidden_layers=1).save_pretrained(tmp_path)
    llm, cpu = emulated_llm(tmp_path, "small"), LLM(tmp_path, framework="numpy")
    with mock.patch.object(_ranks, "sample", wraps=_ranks.sample) as sample:
        for top_ks in [2, 2], [8, 8], [2, 8], [0, 0]:
            params = [replace(SHORT, top_k=k, temperature=3) for k in top_ks]
            assert llm.generate([[1], [2]], params) == cpu.generate([[1], [2]], params)
    given = [call.kwargs["top_k"] for call in sample.call_args_list]
    assert {k for k in given if isinstance(k, int)} == {2, 8}


def test_a_sequence_that_outgrows_its_graphs_table(folder_of):
    expected = LLM(folder_of("llama"), framework="numpy").generate(
        IDS[:13], replace(LONG, max_tokens=7)
    )
    with mock.patch("fastdeploy.engine._runner._TOKENS_IN_A_TABLE", 16):
        llm = emulated_llm(folder_of("llama"), "small")
        assert llm.generate(IDS[:13], replace(LONG, max_tokens=7)) == expected


def test_checking_inputs_turns_graphs_off(folder_of, monkeypatch):
    expected = tokens(LLM(folder_of("llama"), framework="numpy").generate("a", SHORT))
    monkeypatch.setenv("FASTDEPLOY_CHECK_INPUTS", "1")
    assert tokens(emulated_llm(folder_of("llama"), "small").generate("a", SHORT)) == expected


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_a_step_raises_what_its_kernels_report(enforce_eager, folder_of):
    llm = emulated_llm(folder_of("llama"), "small", enforce_eager=enforce_eager)
    expected, engine = llm.generate([IDS[:3]], SHORT), llm.engine()
    engine.add_request(IDS[:3], SHORT)
    engine.step(), engine.step()

    def with_a_bad_slot(*args):
        return pack(*args) | {"slots": ("i", (1,), np.int32([99]))}

    with (
        mock.patch("fastdeploy.engine._runner.pack", with_a_bad_slot),
        pytest.raises(ValueError, match=r"earlier call of paged_attention .* in slots"),
    ):
        engine.step()
    finish(engine)
    assert llm.generate([IDS[:3]], SHORT) == expected


def test_the_cache_takes_its_part_of_the_free_memory(folder_of):
    llm = emulated_llm(folder_of("llama"), "small", gpu_memory_utilization=0.5)
    # A token has keys and values of 2 heads of 8 in 2 layers: 256 bytes.
    with arrays.settings(free_bytes=2 * 48 * 256), pytest.raises(ValueError, match="holds 48"):
        llm.generate(IDS[:49], SHORT)
    with arrays.settings(free_bytes=256), pytest.raises(MemoryError, match="does not fit"):
        llm.engine()


@pytest.mark.parametrize(
    ("major", "saved", "chosen"),
    [(7, "bfloat16", "float32"), (7, "float16", "float16"), (8, "bfloat16", "bfloat16")],
)
def test_auto_picks_a_dtype_that_the_card_has(major, saved, chosen):
    from fastdeploy.checkpoints._loading import _choose_dtype

    device = mock.Mock(is_gpu=True, has_bfloat16=lambda: major >= 8)
    assert _choose_dtype("auto", {"dtype": saved}, device) == chosen
    if major < 8:
        with pytest.raises(ValueError, match="bfloat16 needs a GPU of compute capability 8"):
            _choose_dtype("bfloat16", {}, device)


def test_a_capture_refuses_a_sync_and_leaves_the_card_usable():
    """Without its number of rows, this op reads them from the device."""
    device, names = EmulatedDevice(0), ["hidden", "starts", "lengths", "offsets"]

    def syncing(hidden, starts, lengths, offsets):
        return [rebuild_padding(hidden, starts, lengths, lengths, lengths, offsets, 1)]

    given = np.float32([[7]]), np.int32([0, 1]), np.int32([1]), np.int32([0])
    inputs = tuple(EmulatedArray.of(array, "hopper") for array in given)
    execution = device.runtime.prepare(record(device.runtime, syncing, names), inputs)
    (rows,) = execution.run()
    with pytest.raises(ValueError, match="which a CUDA graph cannot capture"):
        execution.capture()
    assert device.download(rows).tolist() == [[7]]


@pytest.mark.parametrize("quantization", ["wint4", "wint8"])
def test_a_quantized_model_scores_alike_on_each_of_its_products(quantization, folder_of):
    """A long step widens the weights for the framework, and short ones use the tensor cores."""

    def scores(dtype, step):
        options = dict(dtype=dtype, quantization=quantization, max_num_batched_tokens=step)
        params = replace(SHORT, max_tokens=0, logprobs=0, prompt_logprobs=0)
        return scores_of(emulated_llm(folder_of("llama"), **options).generate(IDS[:130], params)[0])

    np.testing.assert_allclose(
        scores("float16", 64), scores("float32", 130), 0, TOLERANCES["float16"]
    )
