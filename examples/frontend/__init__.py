"""A small frontend to copy from. docs/frontends.md explains it."""
