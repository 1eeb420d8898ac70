"""Steps on a mapped cache whose pages are published, matched and freed."""

import attnd
import pytest
import torch
from test_mapped import GQA, Context, assert_close, compute, contexts_of, randn, run_step


def test_steps_follow_the_pages_that_publishing_and_matching_exchange(daemon):
    with daemon.create_cache("gqa", 8, prefix_cache=True, **GQA) as cache, cache.map() as mapped:
        first, second = contexts_of(mapped, 9, 9)
        tokens = torch.arange(9, device=mapped.device)
        assert first.sequence.publish(tokens) == second.sequence.publish(tokens) == 8
        second.rows[:8] = first.rows[:8]
        third = Context(cache.sequence(), mapped.device, first.rows[:8])
        assert cache.match(tokens, to=third.sequence) == 8 and cache.info()["free_pages"] == 4
        contexts = [first, second, third]
        with mapped.step([context.sequence for context in contexts]) as step:
            for _ in range(2):
                compute(step, contexts)
                step.advance()
            step.keep(0)
        run_step(mapped, [third], 2, start_pos=6)  # into a published page
        for context in contexts:
            context.assert_held_by_the_daemon()


@pytest.mark.parametrize("ahead", [0, 6])
def test_a_window_decodes_far_beyond_the_size_of_its_cache(daemon, ahead):
    with daemon.create_cache("gqa", 6, keep_tokens=5, **GQA) as cache, cache.map() as mapped:
        context = Context(cache.sequence(), mapped.device)
        with mapped.step(context.sequence, ahead=ahead) as step:
            for _ in range(60):
                new, q = randn(mapped.device, 1, 2, 2, 2, 64), randn(mapped.device, 1, 4, 64)
                context.rows = torch.cat([context.rows, new])[-6:]
                for layer in range(2):
                    o = step.paged_attention(layer, q, new[:, layer, 0], new[:, layer, 1], window_left=5)
                    assert_close(o, context.attention(layer, q))
                step.advance()
            freed = step.first_pos[0] // 4
            assert freed > 9 and (step.kv_indices[: freed + 1] == -1).tolist() == [True] * freed + [False]
            for window in {}, {"window_left": 30}:
                with pytest.raises(attnd.Conflict, match="keep_tokens has freed"):
                    step.paged_attention(0, q, new[:, 0, 0], new[:, 0, 1], **window)
            step.keep(0)
        with mapped.step(context.sequence, 0) as step:
            assert step.first_pos.tolist() == [context.sequence.refresh()["first_pos"]]
