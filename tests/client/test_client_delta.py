"""gated_delta and caches of kind delta."""

import re

import attnd
import formulas
import numpy as np
import pytest
from harness import ARGS, BINARY, ROOT

rng = np.random.default_rng(19)
KEYS = {"num_k_heads": 1, "head_dim_k": 16}
ROWS = [rng.standard_normal(shape).astype(np.float16) for shape in ((90, 96), (90, 2, 16), (90, 2))]
WEIGHTS = (
    rng.standard_normal((96, 4)).astype(np.float16),
    np.float32([-1, 0]),
    np.full((2, 16), -4, np.float32),
)
GATE = {"decay_lower_bound": -1}


@pytest.fixture(scope="module")
def client():
    with attnd.launch(*ARGS, binary=BINARY) as running:
        yield running


@pytest.fixture
def cache(client):
    with client.create_cache(
        "delta", 8, dtype="FP16", num_v_heads=2, head_dim_v=32, decay_dim=16, **KEYS
    ) as made:
        yield made


def inputs(*spans):
    return *(np.concatenate([rows[start:end] for start, end in spans]) for rows in ROWS), *WEIGHTS


@pytest.fixture(scope="module")
def whole(client):
    return client.gated_delta(*inputs((0, 90)), **KEYS, **GATE).o


def test_the_callers_states_carry_a_sequence_on(client, whole):
    want, _, _ = formulas.gated_delta(*(x.astype(float) for x in inputs((0, 90))), **KEYS, **GATE)
    np.testing.assert_allclose(whole, want, atol=2**-10 * np.abs(want).max())
    first = client.gated_delta(*inputs((0, 50)), **KEYS, **GATE, outputs=["final_state", "final_conv_state"])
    states = {"state": first.final_state, "conv_state": first.final_conv_state}
    assert np.array_equal(client.gated_delta(*inputs((50, 90)), **states, **KEYS, **GATE).o, whole[50:])


def test_sequences_keep_their_positions(cache, whole):
    cache.gated_delta(sequence := cache.sequence(), *inputs((0, 60)), **GATE)
    fork = sequence.fork(50)
    o = cache.gated_delta([sequence, fork], *inputs((60, 62), (50, 53)), counts=[2, 3], **GATE).o
    assert np.array_equal(o, whole[np.r_[60:62, 50:53]])
    with pytest.raises(attnd.Conflict, match="back to 46"):
        sequence.truncate(45)
    assert (sequence.length, fork.length, sequence.refresh()["earliest_cut"]) == (62, 53, 46)


def test_a_long_write_whose_reply_is_lost_is_sent_again(relay, cache, whole):
    with attnd.Client(relay.address) as client:
        through_relay = client.open_cache(cache.name)
        through_relay.gated_delta(sequence := through_relay.sequence(), *inputs((0, 20)), **GATE)
        relay.script.append("lose")
        assert np.array_equal(through_relay.gated_delta(sequence, *inputs((20, 90)), **GATE).o, whole[20:])
    assert sum(b"gated_delta" in head for head in relay.seen) == 3


def test_the_manuals_example(monkeypatch):
    monkeypatch.setenv("ATTND_BIN", str(BINARY))
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "delta.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert names["again"].shape == (10, 32, 128) and names["again"].any()
