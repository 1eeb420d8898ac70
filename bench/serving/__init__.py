"""The load test: starts a daemon, fills caches, drives it with wrk and checks what comes back."""
