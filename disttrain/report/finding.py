"""What a rule has found."""

from dataclasses import dataclass, field


@dataclass
class Finding:
    kind: str
    title: str
    # What was seen, with its numbers.
    message: str
    advice: str
    layers: list[str] = field(default_factory=list)
