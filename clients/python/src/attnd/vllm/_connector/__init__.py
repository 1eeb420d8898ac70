"""The KV connector, which keeps prompts' blocks in the daemon. `hooks` is what vLLM calls."""
