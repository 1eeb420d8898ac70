"""Random quantised experts, each with the values that it stands for."""

import formulas
import numpy as np
from samples import Typed, normal, rng, typed

GPT_OSS = {
    "weight_format": "mxfp4",
    "gate_interleaved": True,
    "activation_alpha": 1.702,
    "activation_limit": 2,
    "activation_offset": 1,
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8_blocks(experts, n, k, scale_datatype="FP32"):
    codes = normal(experts, n, k, datatype="FP8_E4M3", scale=40)
    blocks = (experts, -(-n // 128), -(-k // 128))
    scales = typed(rng.uniform(0.5, 2, blocks) / 40 / k**0.5, scale_datatype)
    return codes, scales, codes.values * scales.values.repeat(128, 1).repeat(128, 2)[:, :n, :k]


def mxfp4(experts, n, k):
    """The codes are [E, N, K/32, 16], as gpt-oss stores them."""
    nibbles, exponents = rng.integers(0, 16, (experts, n, k)), rng.integers(120, 124, (experts, n, k // 32))
    codes = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).astype("u1").reshape(experts, n, -1, 16)
    values = E2M1[nibbles] * 2.0 ** (exponents.repeat(32, 2) - 127)
    return Typed("UINT8", codes), Typed("UINT8", exponents.astype("u1")), values


class Layer:
    """`inputs` are moe's weights, scales and biases."""

    def __init__(self, quantise, experts, hidden, inner, bias_datatype=None):
        self.inputs, self.values, self.hidden = {}, {}, hidden
        for name, shape in (("gate_up", (experts, 2 * inner, hidden)), ("down", (experts, hidden, inner))):
            self.inputs[f"w_{name}"], self.inputs[f"w_{name}_scale"], self.values[f"w_{name}"] = quantise(
                *shape
            )
            if bias_datatype:
                self.inputs[f"b_{name}"] = normal(*shape[:2], datatype=bias_datatype)
                self.values[f"b_{name}"] = self.inputs[f"b_{name}"].values

    def tokens(self, count, ids, datatype="BF16"):
        return {
            "x": normal(count, self.hidden, datatype=datatype),
            "topk_ids": rng.integers(-1, ids, (count, 3)),
            "topk_weights": typed(rng.random((count, 3)), "FP32"),
        }

    def formula(self, tokens, **options):
        x, ids, weights = tokens.values()
        return formulas.moe(x.values, ids, weights.values, **self.values, **options)
