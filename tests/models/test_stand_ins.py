"""transformers on the FlashAttention stand-ins."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys, torch, transformers
from attnd import kernels

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":  # where transformers would not offer FlashAttention
    transformers.utils.import_utils.is_torch_cuda_available = lambda: True
    from transformers.modeling_flash_attention_utils import FLASH_ATTENTION_COMPATIBILITY_MATRIX
    for needs in FLASH_ATTENTION_COMPATIBILITY_MATRIX.values():
        needs["supported_devices"] = [(lambda: True, "cpu")]
        needs.pop("cuda_min_major_version", None)

torch.manual_seed(0)
sizes = dict(vocab_size=99, hidden_size=256, intermediate_size=64, num_hidden_layers=2, initializer_range=0.1)
config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
model = transformers.LlamaForCausalLM(config).to(device, torch.float16).eval()
prompts = [torch.randint(3, 99, (length,)).tolist() for length in (5, 300, 41)]

model.set_attn_implementation(sys.argv[1])
settings = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1, pad_token_id=0)
limits = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=128)
results = model.generate_batch(prompts, settings, limits, progress_bar=False)
assert len(results) == 3 and kernels._plan.PLANS, "attnd was not called"

model.float().set_attn_implementation("eager")
for result in results.values():
    new = torch.tensor(result.generated_tokens, device=device)
    tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
    logits = model(tokens).logits[0, -9:-1]
    gaps = logits.amax(1) - logits[range(8), new]  # FP16 alone moves a logit by up to 0.02
    assert gaps.max() < 0.05, f"after {len(result.prompt_ids)} tokens, the choices trail by {gaps}"
"""


@pytest.mark.parametrize("implementation", ["flash_attention_2", "flash_attention_3"])
def test_generate_batch_picks_the_tokens_of_eager_attention(implementation, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "attnd.compat", "--replace", tmp_path / "program.py", implementation]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
