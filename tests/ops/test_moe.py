import itertools

import numpy as np

from fastdeploy.network._panels import to_panels
from fastdeploy.ops.gpu import moe_experts, moe_route
from tests.ops.test_layers import rounding_of
from tests.parity import FLOATS, LAYOUTS, OpTest, f32, i32, on_backends

FLOAT32 = FLOATS[0]


class RouteTest(OpTest):
    @on_backends()
    def test_every_option(self):
        sizes = (1, 1), (7, 7), (64, 6), (130, 40), (1024, 2)
        for (count, top_k), dtype, layout in zip(sizes, FLOATS * 2, LAYOUTS * 5, strict=False):
            scores = layout(self.rng.normal(0, 2, (3, count)).astype(dtype))
            biases = None, f32(self.rng.normal(0, 0.1, count))
            for bias, sigmoid, renormalize in itertools.product(biases, *[[False, True]] * 2):
                options = dict(bias=bias, sigmoid=sigmoid, renormalize=renormalize)
                self.check(moe_route, scores, top_k, **options, tolerance=rounding_of(FLOAT32))

    @on_backends()
    def test_ties_go_to_the_lower_expert_and_underflow_makes_none(self):
        scores = f32([[0, -0.0, 0, 0], [-300, -np.inf, 0, -200], [np.nan, 1, -np.inf, 2]])
        experts, _ = self.call(moe_route, scores, 4)
        self.assertEqual(experts.tolist(), [[0, 1, 2, 3], [2, 3, 0, 1], [3, 1, 0, 2]])

    @on_backends()
    def test_a_bias_changes_the_choice_and_not_the_weights(self):
        options = dict(bias=f32([1, 0]), renormalize=False)
        experts, weights = self.call(moe_route, np.log(f32([[1, 3]])), 1, **options)
        self.assertEqual(experts.tolist(), [[0]])
        self.assertAlmostEqual(weights.item(), 0.25, places=6)

    @on_backends()
    def test_bad_arguments(self):
        scores = f32([[1, 2]])
        self.assert_refused(ValueError, "top_k must be 1 to 2", moe_route, scores, 3)
        self.assert_refused(ValueError, "bias must have shape", moe_route, scores, 1, bias=f32([1]))
        self.assert_refused(ValueError, "1 to 1024", moe_route, np.zeros((1, 1025), "f4"), 1)


class ExpertsTest(OpTest):
    def make(self, tokens, dtype=FLOAT32, count=5, size=24, width=12, top_k=2):
        def normal(*shape):
            return (self.rng.standard_normal(shape) / shape[-1] ** 0.5).astype(dtype)

        return {
            "x": normal(tokens, size) * dtype.type(4),
            "experts": i32(self.rng.integers(-1, count, (tokens, top_k))),
            "weights": self.rng.random((tokens, top_k), np.float32),
            "gate_up": normal(count, 2 * width, size),
            "down": normal(count, size, width),
        }

    @on_backends()
    def test_dtypes_sizes_and_layouts(self):
        sizes = (1, 1), (24, 12), (37, 19), (132, 4)
        for dtype, ((size, width), layout) in itertools.product(
            FLOATS, zip(sizes, LAYOUTS * 4, strict=False)
        ):
            given = self.make(3, dtype, size=size, width=width)
            given = {name: layout(value) for name, value in given.items()}
            self.check(moe_experts, **given, tolerance=rounding_of(dtype))
        given |= {"x": f32(given["x"]), "addend": f32(given["x"]), "activation": "gelu"}
        self.check(moe_experts, **given, tolerance=rounding_of(FLOAT32))

    @on_backends()
    def test_a_tokens_bits_do_not_depend_on_the_batch(self):
        given = self.make(40 if self.backend.is_gpu else 500, count=2, size=8, width=4)
        out = self.check(moe_experts, **given, tolerance=rounding_of(FLOAT32))
        for rows in slice(0, 1), slice(31, 40):
            some = {name: given[name][rows] for name in ("x", "experts", "weights")}
            self.assert_same(self.call(moe_experts, **given | some), out[rows])

    @on_backends()
    def test_experts_that_nobody_chose_are_not_used(self):
        given = self.make(2) | {"experts": i32([[3, 1], [-1, 3]])}
        expected = self.call(moe_experts, **given)
        given["gate_up"][[0, 2, 4]] = given["down"][[0, 2, 4]] = given["weights"][1, 0] = np.nan
        self.assert_same(self.call(moe_experts, **given), expected)

    @on_backends("emulator")
    def test_it_reads_only_the_chosen_weights_and_never_waits(self):
        given = self.make(1, count=64, size=64, width=32) | {"experts": i32([[3, 40]])}
        placed = {name: self.put(value) for name, value in given.items()}
        with self.backend.emulator.counting() as counts:
            moe_experts(**placed)
        self.assertEqual(counts["syncs"], 0)
        # Each weight comes with an input, and each thread reads its tile.
        self.assertLess(counts["loaded_bytes"], given["gate_up"].nbytes / 4)

    @on_backends("numpy")
    def test_panels_give_the_same_bits(self):
        for dtype in FLOATS:
            given = self.make(9, dtype, size=300, width=19)
            panels = {name: to_panels(given[name]) for name in ("gate_up", "down")}
            expected = self.call(moe_experts, **given)
            self.assert_same(self.call(moe_experts, **given | panels), expected)

    @on_backends()
    def test_bad_arguments(self):
        good = self.make(1)
        for name, value, message in [
            ("experts", i32([[0, 5]]), "experts must be from -1 to 4, got 5 in row 0"),
            ("weights", f32([[1]]), r"weights must have shape \[1, 2\]"),
            ("gate_up", good["gate_up"][:, 1:], r"gate_up must have shape \[5, 24, 24\]"),
            ("activation", "tanh", "activation must be one of"),
        ]:
            self.assert_refused(ValueError, message, moe_experts, **good | {name: value})

    @on_backends("emulator")
    def test_a_gpu_reports_a_bad_expert_later(self):
        self.call(moe_experts, **self.make(1) | {"experts": i32([[0, 5]])})
        self.assertRegex(self.take_report(), "moe_experts .* experts")
