"""What the scheduler tells the workers in each step."""

from dataclasses import dataclass, field


@dataclass
class Transfer:
    request_id: str
    keys: list[str]
    """Of the prompt's blocks, from its start."""
    blocks: list[int]
    first: int = 0
    """The blocks before this one stay as they are."""


@dataclass
class Plan:
    salt: str = ""
    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)
    """Their blocks are complete after this step."""
    overwritten: list[int] = field(default_factory=list)
    """The blocks that get new contents from this step on."""
    is_idle: bool = False
    """Whether the step computes nothing."""
