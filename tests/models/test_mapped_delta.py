"""Steps on a mapped cache of kind delta, against one call on each whole sequence."""

import random

import attnd
import pytest
import torch
from attnd import kernels

KEYS = {"num_k_heads": 1, "head_dim_k": 16}


@pytest.fixture
def mapped(daemon, device):
    torch.manual_seed(1)
    with (
        daemon.create_cache("delta", 16, num_layers=2, num_v_heads=2, **KEYS) as cache,
        cache.map() as mapping,
        torch.device(device),
    ):
        yield mapping


class Contexts:
    """Each sequence's rows so far, in which a row is mixed_qkv, a and b."""

    def __init__(self):
        self.rows = {}
        self.weights = [(torch.randn(64, 4).bfloat16(), torch.randn(2) - 5, torch.randn(2)) for _ in range(2)]

    def compute(self, run, sequences, start_pos, counts):
        new = torch.randn(sum(counts), 68).bfloat16()
        for sequence, start, rows in zip(sequences, start_pos, new.split(counts), strict=True):
            self.rows[sequence.id] = torch.cat([self.rows.get(sequence.id, rows)[:start], rows])
        for layer, weights in enumerate(self.weights):
            want = [
                kernels.gated_delta(*columns(self.rows[sequence.id]), *weights, **KEYS).o[start:]
                for sequence, start in zip(sequences, start_pos, strict=True)
            ]
            assert torch.equal(run(layer, *columns(new), *weights), torch.cat(want))

    def in_step(self, step, sequences):
        self.compute(step.gated_delta, sequences, step.start_pos.tolist(), step.counts.tolist())

    def over_http(self, cache, sequence, count):
        def run(layer, *tensors):
            return cache.gated_delta(sequence, *(x.cpu() for x in tensors), layer=layer).o.to(tensors[0])

        self.compute(run, [sequence], [sequence.length], [count])


def columns(rows):
    return [part.contiguous() for part in rows.split([64, 2, 2], 1)]


@pytest.mark.parametrize("ahead", [0, 5, 32])
def test_prompts_drafts_and_forks_in_steps_and_over_http(mapped, ahead):
    cache, contexts, rng = mapped.cache, Contexts(), random.Random(ahead)
    sequences = [cache.sequence(), cache.sequence()]
    for _ in range(3):
        with mapped.step(sequences, [rng.choice([1, 16, 50]) for _ in sequences], ahead=ahead) as step:
            for _ in range(12):
                contexts.in_step(step, sequences)
                step.keep(
                    [rng.choice([0, n, n, max(n - rng.randint(1, 16), 0)]) for n in step.counts.tolist()]
                )
                step.advance([rng.choice([0, 1, 1, 1, 4, 16, 17, 40]) for _ in sequences])
            contexts.in_step(step, sequences)
        contexts.over_http(cache, sequences[0], 20)
        sequences.pop().delete()
        sequences.append(sequences[0].fork(sequences[0].length - 3))
        contexts.rows[sequences[1].id] = contexts.rows[sequences[0].id]
    assert cache.info()["free_pages"] >= 13


def test_a_replaced_frontend_cannot_change_its_successors_state(mapped):
    cache, contexts = mapped.cache, Contexts()
    contexts.over_http(cache, sequence := cache.sequence(), 20)
    with pytest.raises(attnd.Fenced), mapped.step(sequence, 30) as step:
        contexts.over_http(cache, successor := cache.resume(sequence.id, claim=True), 5)
        for layer, weights in enumerate(contexts.weights):
            step.gated_delta(layer, *columns(torch.randn(30, 68).bfloat16()), *weights)
    contexts.over_http(cache, successor, 5)


def test_a_step_that_keeps_too_few_of_many_tokens_is_aborted(mapped):
    contexts = Contexts()
    contexts.over_http(mapped.cache, sequence := mapped.cache.sequence(), 20)
    with pytest.raises(attnd.Conflict, match="back to 54"), mapped.step(sequence, 50, ahead=8) as step:
        contexts.in_step(step, [sequence])
        step.keep(10)
        step.advance(1)
    assert sequence.lengths == [20, 20]
    contexts.over_http(mapped.cache, sequence, 1)


def test_the_ops_of_other_kinds_are_refused(daemon, mapped):
    rows = torch.zeros(1, 2, 16).bfloat16()
    for call in (
        lambda step: step.append(0, torch.zeros(1, 16, 16), torch.zeros(1, 64)),  # the shapes of two pools
        lambda step: step.paged_attention(0, rows, rows, rows),
        lambda step: step.mla(0, rows, None, sm_scale=1),
        lambda step: step.mla_index(0, rows, rows, topk=4),
    ):
        with (
            pytest.raises(ValueError, match="is of kind delta"),
            mapped.step(mapped.cache.sequence()) as step,
        ):
            call(step)
    with (
        daemon.create_cache("gqa", 1, num_kv_heads=2, head_dim=16) as cache,
        cache.map() as other,
        pytest.raises(ValueError, match="kind gqa"),
        other.step(cache.sequence()) as step,
    ):
        step.gated_delta(0, *[rows] * 6)
