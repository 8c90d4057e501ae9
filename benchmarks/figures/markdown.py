"""Tables, and the lines that say where their figures come from."""

import re
from collections.abc import Iterable, Sequence
from typing import Any


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def short(gpu: str) -> str:
    """The name without its vendor and memory."""
    return re.sub(r"^NVIDIA | \d+GB.*", "", gpu)


def with_origin(text: str, documents: Sequence[dict[str, Any]]) -> str:
    """Empty where the benchmark has not run."""
    return "\n\n".join([text, "\n".join(dict.fromkeys(map(_origin, documents)))]) if documents else ""


def _origin(document: dict[str, Any]) -> str:
    how = f"Measured on the {document['gpu']} with {document['cores']} cores" if document["gpu"] else "Replayed"
    versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items())
    first, last = min([document["date"], *document.get("case_dates", {}).values()]), document["date"]
    when = f"on {last}" if first == last else f"from {first} to {last}"
    return f"{how} {when}, by `{document['command']}` ({versions})."
