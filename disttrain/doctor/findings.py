"""What the doctor found, and how it is printed."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

_INDENT = " " * 16


@dataclass(frozen=True)
class Diagnosis:
    status: Literal["ok", "note", "FAIL"]
    topic: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        first, _, rest = self.text.partition("\n")
        lines = [f"{self.status:<6}{self.topic:<10}{first}"]
        if rest:
            lines.append(textwrap.indent(rest, _INDENT))
        if self.fix:
            lines.append(f"{_INDENT}Fix: {self.fix}")
        return "\n".join(lines)


def failures(findings: Iterable[Diagnosis]) -> list[Diagnosis]:
    return [finding for finding in findings if finding.status == "FAIL"]


def conclusion(findings: Iterable[Diagnosis]) -> str:
    if topics := dict.fromkeys(finding.topic for finding in failures(findings)):
        return f"FAILED: {', '.join(topics)}."
    return "PASSED: this layout trains, saves and resumes."
