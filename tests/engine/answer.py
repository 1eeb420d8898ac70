"""A vLLM engine that answers each line of prompts on standard input with a line on a file descriptor.

answer.py SETTINGS.json DESCRIPTOR
"""

import json
import os
import sys

import torch
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(
        attention_backend="CUSTOM",
        skip_tokenizer_init=True,
        dtype="float16",
        block_size=16,
        max_model_len=256,
        max_num_seqs=4,
        max_num_batched_tokens=64,
        kv_cache_memory_bytes=32 << 20,
        gpu_memory_utilization=0.02,
        enforce_eager=not torch.cuda.is_available(),
        compilation_config={"custom_ops": ["none"]},
        **json.loads(sys.argv[1]),
    )
    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, detokenize=False)
    with os.fdopen(int(sys.argv[2]), "w") as answers:
        for line in sys.stdin:
            prompts = [{"prompt_token_ids": prompt} for prompt in json.loads(line)]
            results = llm.generate(prompts, sampling, use_tqdm=False)
            rows = [(result.num_cached_tokens, list(result.outputs[0].token_ids)) for result in results]
            print(json.dumps(rows), file=answers, flush=True)
