"""The model that chooses for shapes that were never tuned. All times here are made up, but for the shipped ones."""

import gzip
import itertools
import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from costmodel.history import find_gpu_logs
from costmodel.predictor import boosting
from costmodel.predictor.build import correct
from costmodel.predictor.networks import Examples, fit_network
from costmodel.predictor.training import fit_predictor, measured_workloads
from costmodel.predictor.validation import assess, validated_predictor
from costmodel.runlog import SURVEY, Run, Setup, Trial, user_runs, write_packed
from search.best_records import best_records
from search.survey.portfolio import choose_portfolio, greedy_cover
from search.survey.shapes import drawn_workloads
from space.compat.xgboost_loader import xgboost
from space.configs import Space
from space.device import find_device
from space.knobs import Ordered
from space.operator import Operator
from space.plan import map_tensors
from space.registry import find_operator, operator_names
from space.schedule import Rival, Schedule
from space.select.database import Database, open_database
from space.select.predictor import HeldOut
from space.select.predictor_file import save_predictor
from space.select.resolver import Resolver
from space.select.store import predictor_folder, user_models
from space.task import Work, parse_workload
from space.workload import Field, coordinates, distance

H100, H200, A100 = map(find_device, ("H100", "H200", "A100"))
BLOCKS = (1, 2, 4, 8, 16, 32, 64)


class Toy(Operator):
    """Its best BLOCK grows with n, and falls if the data is ragged. PyTorch wins where n is odd."""

    name, code = "toy", "first"
    fields = (Field("n", 1 << 20, ""), Field("lengths", "fixed", "", ("fixed", "ragged"), trait=True))

    def space(self, workload, device):
        return Space([Ordered("BLOCK", BLOCKS)])

    def work(self, workload):
        return Work(100 * workload.size("n"), 0, 0)

    def kernel_hash(self, config):
        return self.code

    def draw(self, rng):
        return {"n": 2 * int(2 ** rng.uniform(13, 23)) + rng.choice((0, 1))}


TOY = Toy()


def true_us(workload, block, shift=0):
    n = workload.size("n")
    best = (math.log2(n) - 14) * 0.4 + 2 + shift - 2 * (workload.shape["lengths"] == "ragged")
    return (2 + n / 30_000) * (1 + 0.08 * (math.log2(block) - best) ** 2) * (1 + abs(shift))


def run_of(op, workload, device, time_of, configs, torch_over_ours=2.0):
    trials = tuple(Trial(config, "ok", time_of(config), op.kernel_hash(config)) for config in configs)
    best = min(trials, key=lambda trial: trial.time_us)
    rival = Rival("torch", best.time_us * torch_over_ours, 10)
    verdict = Schedule(op.name, device, workload.shape, best.config, best.time_us, "measured", host_us=20, rival=rival)
    return Run(workload, Setup(device), SURVEY, trials=trials, verdict=verdict)


def surveyed(count, seed="", device=H200, shift=0, lengths=("fixed",)):
    shapes = (each.shape for each in itertools.islice(drawn_workloads(TOY, seed), count))
    workloads = [TOY.workload({**shape, "lengths": kind}) for shape in shapes for kind in lengths]
    configs = [{"BLOCK": block} for block in BLOCKS]
    runs = [
        run_of(TOY, w, device, lambda c, w=w: true_us(w, c["BLOCK"], shift), configs, 0.7 if w.size("n") % 2 else 2)
        for w in workloads
    ]
    return measured_workloads(TOY, runs)


def mean_loss(predictor, measured):
    return np.mean([assess(predictor, each).loss for each in measured])


@pytest.fixture(scope="module")
def predictor():
    return validated_predictor(surveyed(120))


def decide(predictor, folder, n, device=H200, eager=False, obstacle=lambda config: None):
    save_predictor(predictor, path := folder / "p.json.gz")
    return Resolver(Database(TOY, (), [path]), {"n": n}, device, eager=eager).resolve(obstacle)


def test_a_survey_gives_good_choices_and_times_and_says_how_good(predictor):
    cases = [assess(predictor, each) for each in surveyed(30, "unseen")]
    assert np.mean([case.loss for case in cases]) < 0.02 and predictor.mean_loss < 0.02
    assert np.quantile([abs(case.error) for case in cases], 0.8) < 0.1 and predictor.time_error < 0.1
    assert len(predictor.held_out) == len(predictor.shapes) > 100 and not predictor.follows_default


def test_a_decision_has_the_predicted_time_runner_up_rival_and_error(predictor, tmp_path):
    decision = decide(predictor, tmp_path, 3 << 17)
    workload = TOY.workload(decision.shape)
    assert (decision.source, decision.config, decision.time_error) == ("predicted", {"BLOCK": 16}, predictor.time_error)
    assert decision.time_us == pytest.approx(true_us(workload, 16), rel=0.1)
    assert decision.time_us < decision.runner_up.time_us < decision.rival.time_us
    assert decision.to_json()["evidence"] == "predicted" and "calibrate" not in decision.reason
    second = decide(predictor, tmp_path, 3 << 17, obstacle=lambda config: config == decision.config and "too large")
    assert second.config == decision.runner_up.config and "too large" in second.reason


def test_a_prediction_promises_no_perfect_choice_at_a_shape_that_it_has_seen(predictor, tmp_path):
    lossy = replace(predictor, held_out=(HeldOut(0.5, 0.1, 0, True),) * 9)
    decision = decide(lossy, tmp_path, next(shape["n"] for shape in predictor.shapes if shape["n"] % 2 == 0))
    assert (decision.distance, decision.expected_loss) == (0, 0.1)


def test_pytorch_runs_where_it_is_predicted_faster_on_the_device_or_the_host(predictor, tmp_path):
    assert decide(predictor, tmp_path, (3 << 17) + 1).source == "torch"
    assert [decide(predictor, tmp_path, 1 << 15, eager=eager).source for eager in (False, True)] == [
        "predicted",
        "torch",
    ]


def test_the_worst_loss_over_unseen_traits_is_least():
    both = fit_predictor(surveyed(60, lengths=("fixed", "ragged")))
    choice = both.predict({"n": 1 << 19}, H200).estimates[0]
    assert choice.config == {"BLOCK": 8}  # 16 is best for fixed lengths, and 4 for ragged ones
    assert both.predict({"n": 1 << 19, "lengths": "ragged"}, H200).estimates[0].config == {"BLOCK": 4}


@pytest.mark.parametrize("name", ["embedding_bag", "embedding_bags", "embedding_collection", "embedding_backward"])
def test_indices_that_equal_bags_cannot_have_show_ragged_ones(name):
    op = find_operator(name)
    workload = parse_workload(op, "bags=8,rows=50,dim=4,lengths=ragged")
    even = next(op.inputs(workload, "cpu"))
    uneven = map_tensors(even, lambda name, tensor: tensor[:-1] if name in ("indices", "indices[0]") else tensor)
    front = op.frontend
    assert (front.evident(even), front.evident(uneven)) == ({}, {"lengths": "ragged"})
    assert front.shape(even) == front.shape(uneven) and front.signature(even) != front.signature(uneven)
    assert front.shape(uneven) | front.evident(uneven) == op.seen(workload.shape)
    decision = Resolver(open_database(op), op.seen(workload.shape), H200).best_kernel()
    assert "given lengths=ragged" in decision.reason and decision.shape == front.shape(uneven)


def test_another_architecture_is_told_to_calibrate_which_corrects_the_model(predictor, tmp_path):
    foreign = decide(predictor, tmp_path, 3 << 17, A100)
    assert "`tiletune calibrate --op toy`" in foreign.reason and foreign.expected_loss is foreign.time_error is None
    corrected = validated_predictor(surveyed(12, "few", A100, shift=-2), predictor)
    unseen = surveyed(30, "unseen", A100, shift=-2)
    assert mean_loss(predictor, unseen) > 0.2 > 0.05 > mean_loss(corrected, unseen)
    assert "calibrate" not in decide(corrected, tmp_path, 3 << 17, A100).reason


def test_a_few_noisy_shapes_of_a_like_gpu_correct_the_times_and_spoil_no_choice(predictor):
    rng, configs = random.Random(0), [{"BLOCK": block} for block in BLOCKS]

    def on_h100(count, seed, noise):
        def run(workload):
            times = {block: 2 * true_us(workload, block) * rng.lognormvariate(0, noise) for block in BLOCKS}
            return run_of(TOY, workload, H100, lambda config: times[config["BLOCK"]], configs)

        return measured_workloads(TOY, map(run, itertools.islice(drawn_workloads(TOY, seed), count)))

    few, unseen = on_h100(24, "few", 0.15), on_h100(40, "unseen", 0)
    corrected = validated_predictor(few, predictor)
    assert mean_loss(corrected, unseen) < 0.01 < mean_loss(fit_predictor(few, predictor), unseen)
    errors = [np.median([abs(assess(model, each).error) for each in unseen]) for model in (predictor, corrected)]
    assert errors[0] > 0.25 > 0.15 > errors[1]


def test_a_choice_that_does_not_fit_the_gpu_is_scored_by_the_next(predictor):
    (whole,) = surveyed(1, "one")
    first, second, *_ = (each.config for each in predictor.predict(whole.workload.shape, H200).estimates)
    run = run_of(TOY, whole.workload, H200, lambda config: 5 + (config != second), [{"BLOCK": b} for b in BLOCKS])

    def loss(status):
        trials = tuple(replace(t, status=status, time_us=None) if t.config == first else t for t in run.trials)
        return assess(predictor, *measured_workloads(TOY, [replace(run, trials=trials)])).loss

    assert (loss("resources"), loss("wrong")) == (0, 10)


def test_the_rule_chooses_where_the_models_do_no_better():
    workloads = list(itertools.islice(drawn_workloads(TOY, ""), 8))
    default, configs = TOY.default(workloads[0], H200), [{"BLOCK": block} for block in BLOCKS]
    runs = [run_of(TOY, each, H200, lambda config: 5 + (config != default), configs) for each in workloads]
    model = validated_predictor(measured_workloads(TOY, runs))
    assert model.follows_default and [each.config for each in model.predict({"n": 99}, H200).estimates] == [default]
    assert validated_predictor(measured_workloads(TOY, runs[:4])) is None


def test_an_edited_kernel_or_a_damaged_file_leaves_the_choice_to_the_rule(predictor, tmp_path, monkeypatch, caplog):
    save_predictor(predictor, path := tmp_path / "p.json.gz")
    whole = gzip.decompress(path.read_bytes())
    for content in (b"junk", gzip.compress(whole[:999]), gzip.compress(whole.replace(b'"columns"', b'"other"'))):
        path.write_bytes(content)
        assert Resolver(Database(TOY, (), [path]), {"n": 64}, H200).best_kernel().source == "default"
    assert len(caplog.messages) == 3 and all("tiletune train" in message for message in caplog.messages)
    monkeypatch.setattr(TOY, "code", "edited")
    assert decide(predictor, tmp_path, 3 << 17).source == "default"


def test_a_file_that_is_foreign_or_does_not_hold_together_is_skipped(tmp_path, caplog):
    save_predictor(fit_predictor(surveyed(5)), path := tmp_path / "p.json.gz")
    whole = json.loads(gzip.decompress(path.read_bytes()))
    changes = [{"op": "scan"}, {"shapes": []}, {"configs": [[1]]}, {"winners": [[99]] * 5}, {"host_us": "fast"}]
    changes += [
        {"held_out": [["near", 0, 0, True]]},
        {"columns": ["one"]},
        {"slowdown": whole["slowdown"] | {"leaves": []}},
    ]
    (network,) = whole["lead"]
    changes += [{"time": []}, {"lead": [network | {"weights": network["weights"][::-1]}]}]
    changes += [{"time": [network | {"scaling": [[0] * len(whole["columns"])] * 5}]}]
    for document in (whole, [], *(whole | change for change in changes)):
        path.write_bytes(gzip.compress(json.dumps(document).encode(), 1))
        decision = Resolver(Database(TOY, (), [path]), {"n": 1 << 20}, H200).best_kernel()
        assert decision.source == ("predicted" if document is whole else "default")
    assert len(caplog.messages) == 1 + len(changes) and all(str(path) in message for message in caplog.messages)


def test_a_shape_that_no_config_fits_goes_to_pytorch():
    op = find_operator("scan")
    seen = op.visible(parse_workload(op, f"rows=1000,length=128,inner={1 << 40}").shape)
    decision = Resolver(open_database(op), seen, H200).resolve(lambda config: None)
    assert decision.source == "torch" and "no config fits" in decision.reason


def test_the_arrays_predict_what_xgboost_does():
    rows = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)
    labels, weights = np.sin(rows[:, 0]) + rows[:, 1] * (rows[:, 2] > 0), np.ones(300)
    labels -= labels.mean()
    data = xgboost.QuantileDMatrix(rows, labels, weight=weights, max_bin=64, nthread=1)
    expected = xgboost.train(boosting._SETTINGS | {"max_bin": 64, "seed": 0}, data, 9).inplace_predict(rows + 0.1)
    ours = boosting.fit_trees(rows, labels, weights, None, 9, 0).predict(rows + np.float32(0.1))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_a_network_follows_a_curve_keeps_to_open_ends_and_stays_bounded_far_outside():
    sizes = np.geomspace(1, 1e4, 40, dtype=np.float32)
    rows = [np.array([[size, knob, 0.1] for knob in (1, 2, 3)], np.float32) for size in sizes]
    truth = [np.log(each[:, 0]) / 5 + each[:, 1] / 2 for each in rows]
    ends = np.array([0, 0, 1])  # the third config is only known to be slower than the first
    shapes = [Examples(each, own[[0, 1, 0]], np.ones(3), ends) for each, own in zip(rows, truth, strict=True)]
    network = fit_network(shapes[::2], 0)
    for each, own in zip(rows[1:-1:2], truth[1:-1:2], strict=True):
        first, second, third = network.predict(each)
        assert [first, second] == pytest.approx(own[:2], abs=0.05) and third > second
    assert network.predict(np.array([[1e12, 1, 7, 9]], np.float32)) == pytest.approx(network.predict(rows[-2][:1]))


def test_a_portfolio_starts_with_the_configs_that_cover_most(predictor):
    assert greedy_cover(np.array([[0, 5, 5], [1, 1, 9], [5, 5, 0], [9, 0, 0], [0, 6, 5]])) == [3, 0, 2, 1, 4]
    large = [TOY.workload({"n": n << 20}) for n in range(10, 16)]
    assert choose_portfolio(predictor, large, H200)[0] == {"BLOCK": 64}


@pytest.mark.parametrize("name", operator_names())
def test_drawn_shapes_are_varied_and_every_one_gets_a_valid_choice(name):
    op = find_operator(name)
    workloads, database = list(itertools.islice(drawn_workloads(op, "test"), op.surveyed)), open_database(op)
    assert len(set(workloads)) == op.surveyed and workloads[0] == next(drawn_workloads(op, "test"))
    for field in (field for field in op.fields if field.choices and field.name in ("dtype", "layout")):
        assert len({each.shape[field.name] for each in workloads}) >= min(2, len(field.choices))
    for workload, other in itertools.pairwise(workloads[:25]):
        for device in (H200, A100):
            decision = Resolver(database, op.visible(workload.shape), device).best_kernel()
            assert decision.config in op.space(op.workload(decision.shape), device)
        apart = np.subtract(*(coordinates(op.fields, each.shape) for each in (workload, other)))
        assert np.abs(apart).sum() == pytest.approx(distance(op.fields, workload.shape, other.shape))


@pytest.mark.parametrize("shape", ["m=200,n=4608,k=3584", "m=777,n=8192,k=2048", "m=6304,n=768,k=3072"])
def test_ragged_products_are_left_to_cublas_until_ours_is_measured_faster(shape):
    op = find_operator("matmul")
    seen = op.visible(parse_workload(op, f"{shape},dtype=bf16").shape)
    assert Resolver(open_database(op), seen, H200, eager=False).resolve(lambda config: None).source == "torch"


def test_a_users_runs_correct_the_shipped_model_and_are_no_schedules():
    op = find_operator("scan")
    for workload in itertools.islice(drawn_workloads(op, "mine"), 12):
        space = op.space(workload, A100)
        shipped = open_database(op).predictor(A100).predict(workload.shape, A100).estimates
        configs = [*(each.config for each in shipped), *space.sample(random.Random(0), 6)]
        size = 1 + op.work(workload).bytes / 1e6
        write_packed(user_runs(), run_of(op, workload, A100, lambda c, s=size: s * (3 - 2 * c["STREAM"]), configs))
    (logs,) = find_gpu_logs([user_runs()])
    correction = correct(op, logs, user_models())
    assert correction.loss_after < correction.loss_before and correction.shapes == 12
    decision = Resolver(open_database(op), op.visible(parse_workload(op, "small").shape), A100).best_kernel()
    assert (decision.source, decision.file, decision.config["STREAM"]) == ("predicted", correction.file, True)
    assert not best_records() and len(list(predictor_folder(user_models(), "scan").iterdir())) == 1
    assert correct(op, replace(logs, summaries=logs.summaries[:4]), user_models()) is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("fused_linear", "m=16,n=3072,k=2048"),
        ("attention", "keys=2048,width=128"),
        ("fused_quant_linear", "8b-up"),
        ("cached_attention", "batch=16,width=64"),
    ],
)
def test_a_transformers_usual_shapes_have_predicted_times(name, text):
    op = find_operator(name)
    decision = Resolver(open_database(op), op.seen(parse_workload(op, text).shape), H200, eager=False).best_kernel()
    assert decision.source == "predicted" and decision.time_us and decision.rival


def test_fused_linears_default_has_a_margin_only_where_it_was_fitted_to_whole_models():
    op = find_operator("fused_linear")
    cases = ("m=1,k=2048", H200), ("m=16,k=2048", H100), ("m=16,k=1600", H200), ("m=1,k=2048", A100)
    assert [op.default_margin(parse_workload(op, text), device) for text, device in cases] == [0.1, 0.05, 0, 0]


def test_a_margin_also_spares_our_kernel_the_caution_against_pytorch(predictor, tmp_path, monkeypatch):
    unsure, n = replace(predictor, held_out=(HeldOut(0, 1.5, 0, True),)), 1 << 20
    assert decide(unsure, tmp_path, n).source == "torch"
    monkeypatch.setattr(Toy, "default_margin", lambda *_: 1)
    assert decide(unsure, tmp_path, n).source == "predicted"
    assert decide(unsure, tmp_path, n + 1).source == "torch"


def test_a_default_gives_way_only_to_a_gain_over_its_margin(predictor, tmp_path, monkeypatch):
    monkeypatch.setattr(Toy, "default", lambda *_: {"BLOCK": 16})
    sizes = [2 * int(2**exponent) for exponent in np.arange(18, 23, 0.25)]
    free = [predictor.predict({"n": n}, H200).estimates for n in sizes]
    monkeypatch.setattr(Toy, "default_margin", lambda *_: 0.05)
    outcomes = set()
    for n, estimates in zip(sizes, free, strict=True):
        gain = next(each.time_us for each in estimates if each.config == {"BLOCK": 16}) / estimates[0].time_us
        decision = decide(predictor, tmp_path, n)
        assert decision.config == ({"BLOCK": 16} if gain < 1.05 else estimates[0].config)
        outcomes.add((decision.config["BLOCK"] == 16, "fitted to whole models" in decision.reason))
    assert outcomes == {(True, False), (True, True), (False, False)}
