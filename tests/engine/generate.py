"""Generates with vLLM in this process, and checks each grouped-query layer's output as it goes.

    generate.py REQUEST.json REPLY.json

The check is against FlashAttention-3 on a Hopper GPU, inside the CUDA graphs too, and against the
formula on a CPU.
"""

import json
import os
import sys
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import torch
from attnd.vllm import _gqa, _step
from vllm import LLM, SamplingParams

from bench.peers import formulas

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On the device, so that a graph's replay adds to them.
totals = {
    name: torch.zeros((), device=DEVICE)
    for name in ("calls", "captured_calls", "padded_rows", "longest_query", "worst_error")
}


def by_flash_attention(q, k, v, step, scores):
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    sinks = scores["sinks"]
    return flash_attn_varlen_func(
        q,
        k,
        v,
        max_seqlen_q=len(q),
        cu_seqlens_q=step.lengths.qo_indptr,
        max_seqlen_k=step.table.shape[1] * k.shape[1],
        seqused_k=step.lengths.kv_lens,
        block_table=step.table,
        softmax_scale=scores["sm_scale"],
        causal=True,
        window_size=[scores["window_left"], -1 if scores["window_left"] < 0 else 0],
        softcap=scores["logits_soft_cap"],
        s_aux=sinks if sinks is None else sinks.to(q.dtype),
        num_splits=1,
        fa_version=3,
    )


def by_formula(q, k, v, step, scores):
    want, rows = torch.zeros_like(q, dtype=torch.float32), step.lengths.qo_indptr.tolist()
    for b, length in enumerate(step.lengths.kv_lens.tolist()):
        keys, values = (pool[step.table[b]].flatten(0, 1)[:length] for pool in (k, v))
        span = slice(rows[b], rows[b + 1])
        want[span] = formulas.attention(q[span], keys, values, causal=True, **scores)[0]
    return want


def watch(with_sinks):
    make, forward, run = _gqa.Impl.__init__, _gqa.Impl.forward, _step.Step.run

    def make_and_note(self, heads, size, scale, kv_heads, slopes, window, dtype, cap, *rest, **keywords):
        if with_sinks:  # the models that have them are too large for a test
            keywords["sinks"] = torch.linspace(-2, 6, heads, dtype=torch.bfloat16)
        make(self, heads, size, scale, kv_heads, slopes, window, dtype, cap, *rest, **keywords)
        self.scores = {
            "sm_scale": scale,
            "window_left": (window or 0) - 1,
            "logits_soft_cap": cap or 0.0,
            "sinks": keywords.get("sinks"),
        }

    def counted_run(step, *arguments, **keywords):
        totals["calls"] += 1
        totals["captured_calls"] += DEVICE == "cuda" and torch.cuda.is_current_stream_capturing()
        totals["padded_rows"] += step.bounds.max_rows - step.lengths.qo_indptr[-1]
        decodes = step.lengths.qo_indptr.diff() * (step.lengths.kv_lens > request["longest_prompt"])
        totals["longest_query"].clamp_(min=decodes.max())
        return run(step, *arguments, **keywords)

    def checked_forward(self, layer, query, key, value, kv_cache, metadata, output, **keywords):
        forward(self, layer, query, key, value, kv_cache, metadata, output, **keywords)
        if metadata is None:
            return
        step, rows = metadata.step, metadata.step.bounds.max_rows
        if kv_cache.dtype.itemsize == 1:
            kv_cache = kv_cache.view(torch.float8_e4m3fn).to(query.dtype)
        k, v = kv_cache.transpose(1, 2).split(query.shape[2], -1)
        want = (by_formula if DEVICE == "cpu" else by_flash_attention)(query[:rows], k, v, step, self.scores)
        errors = (output[:rows].float() - want).norm(dim=2) / want.float().norm(dim=2).clamp(min=1e-6)
        is_real = torch.arange(rows, device=DEVICE) < step.lengths.qo_indptr[-1]
        totals["worst_error"].clamp_(min=torch.where(is_real, errors.nan_to_num(1e9).amax(1), 0).max())

    _gqa.Impl.__init__, _gqa.Impl.forward, _step.Step.run = make_and_note, checked_forward, counted_run


request = json.loads(Path(sys.argv[1]).read_text())
request["longest_prompt"] = max(len(prompt) for prompts in request["rounds"] for prompt in prompts)
watch(request["sinks"])
graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4, 16, 64]}
llm = LLM(
    attention_backend="CUSTOM",
    skip_tokenizer_init=True,
    max_model_len=512,
    max_num_seqs=16,
    kv_cache_memory_bytes=128 << 20,
    gpu_memory_utilization=0.02,
    enforce_eager=DEVICE == "cpu",
    compilation_config={"custom_ops": ["none"]} if DEVICE == "cpu" else graphs,
    **request["engine"],
)
for total in totals.values():
    total.zero_()
sampling = SamplingParams(
    temperature=0, max_tokens=request["tokens"], logprobs=0, ignore_eos=True, detokenize=False
)
results = [
    {
        "prompt": result.prompt_token_ids,
        "cached": result.num_cached_tokens,
        "tokens": list(out.token_ids),
        "logprobs": [each[token].logprob for token, each in zip(out.token_ids, out.logprobs, strict=True)],
    }
    for prompts in request["rounds"]
    for result in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    for out in result.outputs
]
Path(sys.argv[2]).write_text(
    json.dumps({"results": results} | {name: float(x) for name, x in totals.items()})
)
