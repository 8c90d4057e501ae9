"""What `train` prints: a row for each operator, or with `--verbose` a table for each model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from costmodel.model_card import HEADINGS, MEASURES, ModelSummary, means
from costmodel.predictor.build import Correction
from space.registry import operator_names
from space.terminal import Terminal

_MOST_OPERATORS, _MOST_REGRESSIONS = 10, 2
_LEGEND = """\
Scores are on held-out workloads, which the model was not trained on. 1 is best.
  rank correlation: how well the predicted order of configs matches the measured one
  first pick, best of 10: speed of its top 1 or top 10, relative to the fastest config"""


def print_summary(terminal: Terminal, models: Sequence[ModelSummary], regressions: Sequence[str]) -> None:
    """The user's own kernels come first, so that they are the last to be left out. Then come the most measured."""
    configs = Counter[str]()
    for model in models:
        configs[model.op] += model.rows
    names = sorted(configs, key=lambda name: (name in operator_names(), -configs[name]))
    rows = []
    for name in names[:_MOST_OPERATORS]:
        own = [model for model in models if model.op == name]
        scores = means([quality for model in own for quality in model.held_out])
        rows.append((name, len(own), f"{configs[name]:,}", *scores))
    terminal.table(("operator", "GPUs", "configs", *HEADINGS), rows)
    if len(names) > len(rows):
        terminal.say(f"and {len(names) - len(rows):,} more")
    if any(not any(model.held_out for model in models if model.op == row[0]) for row in rows):
        terminal.say("A dash means that no GPU has a second workload to test the model on.")
    print_footer(terminal, regressions, _MOST_REGRESSIONS)


def print_model(terminal: Terminal, model: ModelSummary) -> None:
    terminal.say(f"{model.op} on the {model.gpu}: {model.rows:,} configs from {model.runs} runs")
    rows = [(q.workload, q.rows, *(f"{getattr(q, name):.3f}" for name in MEASURES)) for q in model.held_out]
    for title, qualities in (("mean", model.held_out), ("mean, by the other GPUs' models", model.from_other_gpus)):
        if qualities:
            rows.append((title, "", *means(qualities)))
    if rows:
        terminal.table(("held-out workload", "configs", *HEADINGS), rows)
    else:
        terminal.say("Not validated: that takes a second workload or GPU.")
    terminal.say()


def print_footer(terminal: Terminal, regressions: Sequence[str], most: int | None = None) -> None:
    """What the scores mean, and which have fallen."""
    terminal.say(_LEGEND)
    lines = [f"WORSE: {text}." for text in regressions[:most]]
    if left_out := len(regressions) - len(lines):
        lines[-1] += f" {left_out:,} more fell too, which CARD.md lists."
    for line in lines:
        terminal.say(line)


def print_corrections(terminal: Terminal, corrections: Sequence[Correction]) -> None:
    if not corrections:
        return
    rows = []
    for each in corrections:
        shares = ("-" if share is None else f"{share:.1%}" for share in (each.loss_before, each.loss_after))
        rows.append((each.op, each.gpu, each.shapes, *shares, "yours" if each.file else "shipped"))
    terminal.table(("predictor", "GPU", "shapes", "loss before", "loss after", "in use"), rows, left=2)
    terminal.say("A loss is how much slower an untuned shape runs than its fastest timed config, on held-out shapes.")
