"""Real vLLM engines share prompts through a daemon, and do without it when they must."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import attnd
import pytest
import torch
import transformers
from attnd.vllm._connector.store import PAUSE_S
from harness import ARGS, BINARY, eventually

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The lighthouse has two hundred and twelve steps, and its door is painted green. Its lamp burns oil, "
    "and its great lens turns once in every forty seconds. The weather is written each evening in a red "
    "book, which lies on a table at the foot of the stairs. In winter the supply boat comes only once a "
    "month, and brings flour, coal and letters. "
)
QUESTIONS = ["The door of the lighthouse is painted", "In winter the boat brings"]


@pytest.fixture(scope="module")
def expected():
    """Two prompts with a common start, and transformers' tokens for them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    prompts = transformers.AutoTokenizer.from_pretrained(NAME)([STORY + text for text in QUESTIONS]).input_ids
    ends = [
        model.generate(torch.tensor([p]), max_new_tokens=4, do_sample=False)[0, len(p) :] for p in prompts
    ]
    return prompts, [end.tolist() for end in ends]


@contextlib.contextmanager
def engine(environment, daemon, **settings):
    """Without a prefix cache of its own, so whatever it does not compute came from the daemon."""
    transfer = {
        "kv_connector": "AttndConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"address": daemon.address, "host_gib": 0.25, "timeout_s": 5},
    }
    settings |= {"model": NAME, "enable_prefix_caching": False, "kv_transfer_config": transfer}
    reading, writing = os.pipe()
    command = [sys.executable, Path(__file__).with_name("answer.py"), json.dumps(settings), str(writing)]
    options = {"stdin": subprocess.PIPE, "text": True, "pass_fds": [writing], "start_new_session": True}
    with subprocess.Popen(command, env=environment, **options) as process, os.fdopen(reading) as answers:
        os.close(writing)

        def ask(prompts):
            print(json.dumps(prompts), file=process.stdin, flush=True)
            cached, tokens = zip(*json.loads(answers.readline()), strict=True)
            return list(cached), list(tokens)

        try:
            yield ask
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_a_second_engine_takes_a_prompt_from_the_daemon_and_survives_its_faults(environment, expected):
    prompts, tokens = expected
    stored = len(prompts[0]) // 16 * 16
    common = len(os.path.commonprefix(prompts)) // 16 * 16
    with attnd.launch(*ARGS, binary=BINARY) as daemon:
        with engine(environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, daemon) as ask:
            assert ask(prompts[:1]) == ([0], tokens[:1])
            (cache,) = (daemon.open_cache(fields["name"]) for fields in daemon.caches())
            eventually(lambda: cache.info()["cached_pages"] == stored // 16)

        with engine(environment, daemon) as ask:
            assert 64 <= common <= stored < len(prompts[0])
            assert ask(prompts) == ([stored, common], tokens)

            # The lookup finds the pages in host memory, and then the device has no room for them.
            eventually(lambda: cache.info()["num_sequences"] == 0)
            with cache.map() as mapped, mapped.step(cache.sequence(), cache.num_pages * 16) as step:
                assert ask(prompts[:1])[1] == tokens[:1]
                step.keep(0)
            assert 'route="match_prefix",code="out_of_pages"' in daemon.metrics()
            assert ask(prompts[:1]) == ([stored], tokens[:1])

            daemon.process.send_signal(signal.SIGSTOP)
            try:
                assert ask(prompts[:1]) == ([0], tokens[:1])
            finally:
                daemon.process.send_signal(signal.SIGCONT)
            time.sleep(PAUSE_S)
            assert ask(prompts[:1]) == ([stored], tokens[:1])

            daemon.process.kill()
            assert ask(prompts[:1]) == ([0], tokens[:1])
