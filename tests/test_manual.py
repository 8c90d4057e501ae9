"""What the README, the manual and examples/ tell a user to run."""

import importlib
import json
import re
import shlex
import shutil
import subprocess

import pytest

from benchmarks import raw
from benchmarks.figures import kernels, markdown, models, tuners
from benchmarks.figures.pages import generated
from tests.support import ON_GPU, ROOT, python, with_kernels
from tiletune.__main__ import _VERBS

PAGES = [ROOT / "README.md", ROOT / "data/README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The names that the README's Python takes as given.
GIVEN = """
import torch
from tests.support import bag_args
indices, weight, offsets = bag_args()
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [words for line in lines for part in line.split("&&") if (words := shlex.split(part, comments=True))]


def test_the_readme_runs_from_top_to_bottom(tmp_path):
    """`make` only shows what it would do. Installing and training are slow, and test_packaging.py does both."""
    for program, *arguments in (listed := commands(PAGES[0])):
        if program == "make":
            steps = subprocess.check_output(["make", "--dry-run", *arguments], cwd=ROOT, text=True)
            for step in re.findall(r"python -m (?:search|costmodel)\..*", steps):
                assert step.split() in listed
        elif program != "pip" and not {"train", "costmodel.train"} & set(arguments):
            python(*{"python": [], "tiletune": ["-m", "tiletune"]}[program], *arguments, cwd=tmp_path)
    assert (tmp_path / "schedules.json").is_file()
    (tmp_path / "readme.py").write_text("\n".join([GIVEN, *blocks(PAGES[0], "python")]), encoding="utf-8")
    assert "embedding_bag" in with_kernels("readme.py", cwd=tmp_path).stdout


@pytest.mark.parametrize("page", sorted((ROOT / "docs/tutorials").glob("*.md")), ids=lambda page: page.stem)
def test_a_tutorial_runs_and_prints_what_it_shows(page, tmp_path):
    """Its `console` blocks need a GPU's results, and its `py` blocks are parts of a file."""
    shutil.copytree(ROOT / "examples/matmul_cpu", tmp_path / "examples/matmul_cpu")
    for _, *arguments in commands(page):
        if "--trials" in arguments:
            arguments += ["--trials", "3"]
        python("-m", "tiletune", *arguments, cwd=tmp_path)
    (tmp_path / "tutorial.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    text = page.read_text(encoding="utf-8")
    printed = python(
        "tutorial.py", cwd=tmp_path, gpu=ON_GPU, interpret="TRITON_INTERPRET" in text and not ON_GPU
    ).stdout
    after_python = r"^```python\n(?:(?!^```).)*^```\n(?:(?!^```).)*^```text\n(.*?)^```"
    shown = re.findall(after_python, text, re.MULTILINE | re.DOTALL)
    assert shown
    for output in shown:
        assert output in printed or (ON_GPU and "no GPU" in output)


def test_the_pages_have_the_figures_that_the_data_gives():
    for page, text in generated().items():
        assert page.read_text(encoding="utf-8") == text, "run: python -m benchmarks.figures"


def test_a_benchmark_shows_only_what_it_has_measured(tmp_path):
    renderers = tuners.headline, tuners.main_job, tuners.autotune, tuners.dispatch, kernels.sustained
    assert not any(render(tmp_path) for render in renderers)
    steps = {
        "long": [{"seconds": 10.0, "configs": 200, "trials": 100, "pick": ""}, {"key": [1], "took": 0.5, "trials": 15}],
        "long-triton": [{"failed": True}],
        "host": [{"tensors": 2, "tiletune_us": 4.0, "triton_us": 5.0}],
    }
    made_up = {
        "tuning": [{"wall_s": wall_s, "time_us": 60.0} for wall_s in (30.0, 10.0, 12.0)],
        "autotune": steps,
        "dispatch": {"PyTorch": 7.0},
        "sustained": {"small": {"short": [2.0, 3.0], "long": [4.0, 2.0]}},
    }
    for name, results in made_up.items():
        raw.write(tmp_path, name, "a command", "NVIDIA Card", results)
    headline, main_job, autotune, dispatch, sustained = (render(tmp_path) for render in renderers)
    assert "12 s" in headline and "triton.autotune" not in headline
    assert "| Card | 12.0 | 30.0, 10.0, 12.0 |" in main_job and "Measured on the NVIDIA Card" in main_job
    assert "| 10.0 s, 100 trials |  |" in autotune and "| 4 µs | 5 µs |" in autotune and "lone" not in autotune
    assert "| PyTorch | 7.0 |" in dispatch
    assert "short turns | 1.50 |" in sustained and "long turns | 0.50 |" in sustained


def test_a_models_speedup_is_over_the_faster_rival(tmp_path):
    assert not models.whole(tmp_path)
    times = {"eager": None, "default": 30.0, "max-autotune": 40.0, "tiletune": 20.0, "tuned": 16.0}
    facts = {name: {"device_us": us, "first_call_s": us, "error": 0.1} for name, us in times.items()}
    for file, left_out in {"whole_quick": "max-autotune", "whole": "tuned"}.items():
        assert "1.50x" not in models.whole(tmp_path)
        timed = {name: each for name, each in facts.items() if name != left_out}
        result = {"tuning": {"seconds": 9, "tasks": 2, "trials": 40}, "contenders": timed}
        raw.write(tmp_path, file, "a command", "NVIDIA Card", {"net": result})
    assert "| Card | net | device | 20 | 30 | 40 | 1.50x | 0.50 | 1.00 |" in models.whole(tmp_path)
    assert "| Card | net | 1.250 | 2 | 40 | 9 |" in models.whole_tuned(tmp_path)


def test_a_partial_run_does_not_give_its_date_to_the_cases_that_it_keeps(tmp_path):
    def origin_after(**times):
        results = raw.earlier(tmp_path, "net", "NVIDIA Card") | {case: {"us": us} for case, us in times.items()}
        raw.write(tmp_path, "net", "a command", "NVIDIA Card", results)
        return markdown.with_origin("", raw.read(tmp_path, "net"))

    path = raw.write(tmp_path, "net", "a command", "NVIDIA Card", {"a": {"us": 1}, "b": {"us": 2}})
    path.write_text(json.dumps(json.loads(path.read_text()) | {"date": "2020-01-01"}))
    assert "from 2020-01-01 to" in origin_after(a=3)
    assert "from 2020-01-01 to" in origin_after(a=4)
    assert "2020" not in origin_after(b=5)


def test_untuned_shapes_are_summed_up_by_operator_and_together(tmp_path):
    for op, shapes in {"matmul": ("m=8", "m=8,dtype=f32"), "scan": ("rows=2",)}.items():
        times = {"ran_us": 11, "predicted_us": 10.5, "best_us": 10, "torch_us": 22}
        cases = [{"shape": shape, "source": "predicted", **times} for shape in shapes]
        raw.write(tmp_path, f"predicted-{op}", "a command", "NVIDIA Card", {"op": op, "cases": cases})
    calibrated = {"op": "scan", "cases": [cases[0] | {"uncalibrated_us": 15}]}
    raw.write(tmp_path, "predicted-scan", "a command", "NVIDIA Other", calibrated)
    assert "| scan | Other | 1 | 50.0% | 50.0% | 10.0% | 10.0% |" in kernels.calibrated(tmp_path)
    assert "Other" not in (text := kernels.predicted(tmp_path))
    assert "`linear` | Card | 1 |" in text and "| all of these | Card | 3 | 10.0% | 10.0% |  | 100.0% |" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_commands_have_its_options_and_its_links_lead_somewhere(page):
    for program, verb, *arguments in (words for words in commands(page) if len(words) > 1):
        if program == "tiletune":
            module, _, name = _VERBS[verb].partition(":")
            options = getattr(importlib.import_module(module), name).params
            known = {spelling for option in options for spelling in (*option.opts, *option.secondary_opts)}
            assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", " ".join(arguments))) <= known, verb
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, heading in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], file


def examples_in_no_other_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("*.py"))
    return [path.name for path in sorted((ROOT / "examples").glob("[a-z]*")) if f"examples/{path.name}" not in tests]


@pytest.mark.parametrize("name", examples_in_no_other_test())
def test_an_example_runs_and_passes_its_own_checks(name):
    assert name.endswith(".py"), "it needs a test of its own"
    assert "Traceback" not in python(ROOT / "examples" / name, interpret=True).stderr
