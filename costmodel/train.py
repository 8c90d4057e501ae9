"""The `train` command."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import click

from costmodel import shared_model
from space.errors import InputError
from space.formats.files import check_writable
from space.select.store import SHIPPED_MODELS, user_models
from space.terminal import Terminal, json_option, run


@click.command()
@click.option("--data", type=Path, multiple=True, metavar="DIR", help="Run logs. The default is data/ and your own.")
@click.option("--out", type=Path, metavar="DIR", help="The default is your store, where `tune` finds them.")
@click.option("--seed", type=click.IntRange(0, 2**31), default=0)
@click.option("--verbose", is_flag=True, help="Also the scores of each GPU and workload.")
@json_option
def train(data: tuple[Path, ...], out: Path | None, seed: int, verbose: bool, as_json: bool) -> None:
    """Train a cost model for each operator and GPU, validate it on held-out workloads, and write a model card."""
    if missing := [folder for folder in data if not folder.is_dir()]:
        raise InputError(
            f"{missing[0]} is not a folder. --data takes folders of run logs; `tiletune import` reads others."
        )
    from costmodel.build_models import build_models
    from costmodel.history import default_folders, find_gpu_logs
    from costmodel.model_card import regressions, write_card
    from costmodel.predictor.build import build_predictors
    from costmodel.train_output import print_corrections, print_footer, print_model, print_summary

    terminal, out, folders = Terminal(as_json), out or user_models(), data or default_folders()
    check_writable(out / "card.json")
    summaries, all_logs = [], find_gpu_logs(folders)
    if own_logs := [logs for logs in all_logs if not shared_model.is_only_for_it(logs)]:
        terminal.say(
            f"Training {len(own_logs):,} cost model{'s' * (len(own_logs) != 1)}, one for each operator and GPU."
        )
    for summary in build_models(own_logs, out, seed):
        summaries.append(summary)
        if verbose:
            print_model(terminal, summary)
    for model, kernels in shared_model.train(all_logs, out, seed):
        terminal.say(f"Trained one model of {kernels} Triton kernels on the {model.device.name}, for new kernels.")
    if not summaries:
        raise InputError(
            f"there is no measured run in {', '.join(map(str, folders))}. Run logs end in .jsonl or .jsonl.gz."
        )
    earlier = next((card for folder in (out, SHIPPED_MODELS) if (card := folder / "card.json").exists()), None)
    worse = regressions(earlier, summaries) if earlier else []
    write_card(out, summaries, seed, worse)
    if verbose:
        print_footer(terminal, worse)
    else:
        print_summary(terminal, summaries, worse)
    print_corrections(terminal, corrections := list(build_predictors(all_logs, out, seed)))
    terminal.say(f"Wrote the models and CARD.md to {out}." + " --verbose scores each workload." * (not verbose))
    facts = {"models": list(map(asdict, summaries)), "corrections": list(map(asdict, corrections))}
    terminal.result({"out": str(out), **facts, "worse": worse})


if __name__ == "__main__":
    run(train, "python -m costmodel.train")
