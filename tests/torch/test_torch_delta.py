"""The gated delta rule against its recurrence in double precision."""

import itertools

import formulas
import pytest
import torch
from attnd import kernels
from torch_cases import assert_close, indptr

KEYS = {"num_k_heads": 2, "head_dim_k": 16}
HEADS = {"dtype": torch.bfloat16, "num_v_heads": 4, "head_dim_v": 32, **KEYS}
CHANNELS = 192


@pytest.fixture(autouse=True)
def on_each_family(device):
    with torch.device(device):
        yield


def randn(*shape):
    return torch.randn(shape).bfloat16()


def inputs(tokens, *decays):
    """Those with a row for each token, as views of one projection, and the weights."""
    mixed_qkv, b = randn(tokens, CHANNELS + 8)[:, : CHANNELS + 4].split([CHANNELS, 4], 1)
    weights = randn(CHANNELS, 4), torch.randn(4) - 2, torch.randn(4, *decays)
    return (mixed_qkv, randn(tokens, 4, *decays), b), weights


def states(count):
    return torch.randn(count, 4, 16, 32), randn(count, 3, CHANNELS)


def pools(count, decays=1):
    logs = ((2, 16), (4, 32), (4, decays))
    fresh = (*states(count), randn(count, 16, CHANNELS), *(torch.empty(count, 16, *s) for s in logs))
    return [pool.fill_(torch.nan) for pool in fresh]


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(("decays", "bound"), [((), 0.0), ((16,), 0.0), ((16,), -5.0)])
def test_a_ragged_batch_follows_the_recurrence(decays, bound):
    rows, (per_token, weights), initial = indptr([1, 2, 40]), inputs(43, *decays), states(3)
    options, before = {**KEYS, "decay_lower_bound": bound}, [state.clone() for state in initial]
    got = kernels.gated_delta(*per_token, *weights, rows, state=initial[0], conv_state=initial[1], **options)
    assert all(map(torch.equal, initial, before))
    for b, span in enumerate(formulas.spans(rows)):
        given = *(x[span] for x in per_token), *weights, *(state[b] for state in initial)
        o, state, conv_state = map(
            torch.tensor, formulas.gated_delta(*(x.double().cpu().numpy() for x in given), **options)
        )
        assert_close(got.o[span], o, roundings=2)
        torch.testing.assert_close(got.final_state[b].double(), state, rtol=0, atol=2e-5)
        assert torch.equal(got.final_conv_state[b].double(), conv_state)


@pytest.mark.parametrize("has_bounds", [False, True])
def test_a_sequence_moves_between_slots(device, has_bounds):
    (per_token, weights), slots, plan = inputs(12), states(3), kernels.GatedDeltaPlan(device)
    want, others = kernels.gated_delta(*per_token, *weights, **KEYS), slots[0][1].clone()
    plan.plan(kernels.Bounds(2, 4, 0) if has_bounds else [0, 0, 4], **HEADS)
    for start, source, target in (0, -1, 2), (4, 2, 2), (8, 2, 0):
        o = plan.run(
            *(x[start : start + 4] for x in per_token),
            *weights,
            *slots,
            slots=int32(-1, source),
            final_slots=int32(-1, target),
            lengths=kernels.Lengths(int32(0, 0, 4)) if has_bounds else None,
        )
        assert torch.equal(o, want.o[start : start + 4])
    assert torch.equal(slots[0][0], want.final_state[0]) and torch.equal(slots[0][1], others)


@pytest.mark.parametrize("has_bounds", [False, True])
def test_a_sequence_in_pages_goes_back(device, has_bounds):
    (per_token, weights), pages, plan = inputs(70, 16), pools(2, 16), kernels.PagedGatedDeltaPlan(device)
    want, table = kernels.gated_delta(*per_token, *weights, **KEYS).o, int32(-1, -1, -1, 1, 0)
    for start, end in (0, 66), (50, 70), (64, 65):
        batch = kernels.PagedBatch([0], [end], [0, end - start])
        plan.plan(
            kernels.Bounds(1, end - start, 80) if has_bounds else batch, decay_per_channel=True, **HEADS
        )
        lengths = kernels.Lengths(int32(0, end - start), int32(end), int32(0)) if has_bounds else None
        o = plan.run(*(x[start:end] for x in per_token), *weights, *pages, table, lengths=lengths)
        assert torch.equal(o, want[start:end])


def test_compiled_calls_give_the_same_bits_and_write_their_states(device):
    (per_token, weights), table = inputs(5), int32(0)
    in_slots = kernels.GatedDeltaPlan(device).plan([0, 5], **HEADS)
    in_pages = kernels.PagedGatedDeltaPlan(device).plan(kernels.PagedBatch([0], [5], [0, 5]), **HEADS)

    def layer(slots, pages):
        return (
            *kernels.gated_delta(*per_token, *weights, [0, 2, 5], **KEYS),
            in_slots.run(*per_token, *weights, *slots),
            in_pages.run(*per_token, *weights, *pages, table),
        )

    torch.compiler.reset()
    eager = states(1), pools(1)
    compiled = [[tensor.clone() for tensor in group] for group in eager]
    got = torch.compile(layer, fullgraph=True, backend="aot_eager")(*compiled)
    torch.testing.assert_close(
        [*got, *itertools.chain(*compiled)],
        [*layer(*eager), *itertools.chain(*eager)],
        rtol=0,
        atol=0,
        equal_nan=True,
    )


@pytest.mark.parametrize("device", ["cpu"])  # where indices can be read
def test_bad_arguments_are_named_and_change_no_state(device):
    (mixed_qkv, a, b), (conv_weight, a_log, dt_bias) = inputs(3)
    state, conv_state = states(3)
    good = dict(mixed_qkv=mixed_qkv, a=a, b=b, conv_weight=conv_weight, a_log=a_log, dt_bias=dt_bias)
    plan, before = kernels.GatedDeltaPlan(device).plan([0, 1, 3], **HEADS), state.clone()
    slots = int32(0, 1)
    good |= {"state": state, "conv_state": conv_state, "slots": slots, "final_slots": int32(-1, -1)}
    plan.run(**good)
    for message, change in [
        ("mixed_qkv has shape", {"mixed_qkv": mixed_qkv[:, :-16]}),
        ("a has strides", {"a": a.T.contiguous().T}),
        ("a_log is torch.bfloat16", {"a_log": a_log.bfloat16()}),
        ("state has shape", {"state": state.mT.contiguous()}),
        ("conv_state has shape", {"conv_state": conv_state[:2]}),
        (r"slots\[1\] is 3", {"slots": int32(0, 3)}),
        ("writes slot 1", {"final_slots": int32(1, 2)}),
        ("writes slot 2", {"final_slots": [2, 2]}),
        ("1 slots for 2", {"state": state[:1], "conv_state": conv_state[:1], "slots": None}),
        ("plan with Bounds", {"lengths": kernels.Lengths(slots)}),
    ]:
        with pytest.raises(ValueError, match=message):
            plan.run(**good | change)
    with pytest.raises(ValueError, match=r"qo_indptr\[2\] is 4"):
        plan.plan(kernels.Bounds(2, 3, 0), **HEADS).run(**good, lengths=kernels.Lengths(int32(0, 1, 4)))
    assert torch.equal(state, before)
    with pytest.raises(TypeError, match="does not take head_dim$"):
        plan.plan([0, 3], head_dim=16, **HEADS)
    with pytest.raises(TypeError, match="needs dtype"):
        plan.plan([0, 3], num_v_heads=4, **KEYS)
    with pytest.raises(ValueError, match="mixed_qkv has 192 channels"):
        kernels.gated_delta(mixed_qkv, a, b, conv_weight, a_log, dt_bias, num_k_heads=4, head_dim_k=32)


@pytest.mark.parametrize(("table", "message"), [([-1, 0], "goes on from that page"), ([0, 2], r"\[1\] is 2")])
def test_a_page_that_is_missing_is_refused(device, table, message):
    per_token, weights = inputs(3)
    plan = kernels.PagedGatedDeltaPlan(device).plan(kernels.PagedBatch([0], [19], [0, 3]), **HEADS)
    with pytest.raises(ValueError, match=message):
        plan.run(*per_token, *weights, *pools(2), table)


@pytest.mark.parametrize("decays", [(), (128,)])
def test_a_captured_run_serves_new_lengths(device, decays):
    """With heads that go in chunks: as decode steps, as a mixed batch, and as one long prompt."""
    if device == "cpu":
        pytest.skip("the CPU has no graphs")
    keys, rows = {"num_k_heads": 1, "head_dim_k": 128}, int32(0, 0, 0, 0)
    per_token = randn(1500, 512), randn(1500, 2, *decays), randn(1500, 2)
    weights = randn(512, 4), torch.tensor([-7.0, -2.0]), torch.randn(2, *decays)
    slots = torch.randn(3, 2, 128, 128), randn(3, 3, 512)
    plan = kernels.GatedDeltaPlan(device).plan(
        kernels.Bounds(3, 1500, 0),
        dtype=torch.bfloat16,
        num_v_heads=2,
        decay_per_channel=bool(decays),
        **keys,
    )
    plan.run(*per_token, *weights, *slots, lengths=kernels.Lengths(rows))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        o = plan.run(*per_token, *weights, *slots, lengths=kernels.Lengths(rows))
    for bounds in map(indptr, ([1, 1, 1], [200, 4, 17], [0, 1500, 0])):
        used = [x[: bounds[-1]] for x in per_token]
        want = kernels.gated_delta(*used, *weights, bounds, state=slots[0], conv_state=slots[1], **keys)
        rows.copy_(int32(*bounds))
        graph.replay()
        assert all(map(torch.equal, (o[: bounds[-1]], *slots), want))
