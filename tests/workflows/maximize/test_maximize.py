import copy
import itertools
import json
import pickle
from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.certificates.verifier import RationalInterval
from tfnetlocal.core.context import Deadline
from tfnetlocal.workflows.maximize import bounds
from tfnetlocal.workflows.maximize.bounds import find_best_strategy
from tfnetlocal.workflows.maximize.reading import read_expression

BELL = nl.builtin_network("bell")


@pytest.mark.parametrize(
    ("name", "value"), [("chsh", 2), ("i3322", 0), ("bonet", 2), ("mermin", 2)]
)
def test_a_linear_maximum_is_exact(name, value):
    result = nl.maximize(name)
    assert result.value == result.upper_bound == value and result.tight
    assert nl.verify(result.certificate).valid
    assert nl.maximize(name, bound=False, effort="quick").value == value


@pytest.mark.parametrize("seed", range(8))
def test_the_bound_is_the_best_strategy_on_any_network(seed, random_network):
    network = random_network(seed)
    coefficients = np.random.default_rng(seed).normal(size=network.shape).round(2)
    result = nl.maximize(coefficients, network)
    strategy = find_best_strategy(read_expression(coefficients, network, {})[0], Deadline())
    assert (coefficients * strategy.probabilities()).sum() == pytest.approx(result.upper_bound)
    for model_seed in range(20):
        table = nl.LocalModel.random(
            network, 2, seed=model_seed, concentration=0.05
        ).probabilities()
        assert (coefficients * table).sum() <= result.upper_bound + 1e-12
    assert result.tight
    assert result.value == pytest.approx((coefficients * result.behavior.probabilities).sum())


def test_a_convex_expression_is_largest_at_a_strategy():
    result = nl.maximize("(E00 + E11)^2 + |E01 - 3 E10|", BELL)
    values = [
        (a * c + b * d) ** 2 + abs(a * d - 3 * b * c)
        for a, b, c, d in itertools.product((1, -1), repeat=4)
    ]
    assert result.value == result.upper_bound == max(values) == 6


def test_a_quadratic_expression_is_bounded_by_inflation(tmp_path):
    # The two events exclude each other, so their product is at most 1/4, at a mixture.
    result = nl.maximize("p(0,0|0,0) p(1,1|0,0)", BELL, effort="quick")
    assert result.value == 0.25 <= result.upper_bound < 0.2501
    run = result.save(tmp_path / "run")
    assert nl.load(run).upper_bound == result.upper_bound
    other = nl.maximize("p(0,0|0,0) p(1,1|0,0) / 2", BELL, effort="quick").local_bound
    (run / "upper-bound.json").write_text(json.dumps(other.certificate))
    with pytest.raises(nl.InputError, match="another expression"):
        nl.load(run)


def test_no_bound_is_claimed_where_the_maximum_is_a_mixture():
    result = nl.maximize("-sum_{a,b} p(a,b|0,0) log2(p(a,b|0,0))", BELL, effort="quick")
    assert result.value == pytest.approx(2, abs=1e-9) and result.value <= 2
    assert result.upper_bound is None and "none is proved" in str(result)


def test_roots_do_not_raise_the_value_above_the_true_maximum():
    statuses = []
    result = nl.maximize(
        "star-3", effort="quick", progress=lambda _, status: statuses.append(status)
    )
    assert max(float(status.split()[1]) for status in statuses) <= 1
    assert 1 - 1e-7 < result.value <= 1 and result.upper_bound is None


def test_a_function_that_only_tensorflow_can_run_has_no_bound():
    import tensorflow as tf

    result = nl.maximize(lambda p: tf.sin(3 * p[0, 0, 0, 0]), BELL, effort="quick")
    assert result.value == pytest.approx(1) and result.upper_bound is result.certificate is None
    assert result.behavior.probabilities[0, 0, 0, 0] == pytest.approx(np.pi / 6, abs=1e-4)


def test_a_classical_bound_is_not_given_for_a_quantum_value(tmp_path):
    result = nl.load(nl.maximize("chsh", dimensions=2, effort="quick").save(tmp_path / "run"))
    assert result.value == pytest.approx(8**0.5, abs=1e-8)
    assert (result.classical_bound, result.certificate) == (2, None)
    assert result.tight and 8 <= Fraction(result.upper_bound) ** 2 < 8 + 1e-6
    model = result.quantum_model
    table = nl.born(BELL, states=model.states, measurements=model.measurements)
    assert table.distance(result.behavior) < 1e-9 and len(result.figures()) == 2


def test_a_certificate_of_a_larger_value_is_rejected():
    certificate = copy.deepcopy(nl.maximize("chsh").certificate)
    certificate["expression"]["value"] = str(2 + Fraction(1, 10**40))
    assert not nl.verify(certificate).valid


@pytest.mark.parametrize("offset", [Fraction(1, 10**6), Fraction(-1, 10**6)])
@pytest.mark.parametrize(
    ("formula", "options"),
    [("chsh", {}), ("|E00 + E11|", {}), ("|E00 + E11|", {"dimensions": 2})],
    ids=["linear value", "convex value", "convex bound"],
)
def test_exact_value_must_match_float_value(monkeypatch, formula, options, offset):
    enclose_expression = bounds.enclose_expression

    def enclose_with_offset(*arguments):
        interval = enclose_expression(*arguments)
        return RationalInterval(interval.low + offset, interval.high + offset)

    monkeypatch.setattr(bounds, "enclose_expression", enclose_with_offset)
    with pytest.raises(nl.RunError, match="but floating-point evaluation gives"):
        nl.maximize(formula, BELL, **options)


@pytest.mark.parametrize("dimensions", [None, 2])
@pytest.mark.parametrize("bound", [1, 3])
def test_linear_bound_must_match_strategy_oracle(monkeypatch, bound, dimensions):
    monkeypatch.setattr(bounds, "compute_local_bound", lambda *_: bound)
    with pytest.raises(nl.RunError, match=rf"is {bound}\.0, but the strategy oracle gives 2\.0"):
        nl.maximize("chsh", dimensions=dimensions)


def test_value_must_not_exceed_bound():
    certificate = nl.maximize("chsh").certificate
    bound = bounds.ExpressionBound(2 - Fraction(1, 10**40), "too small")
    with pytest.raises(nl.RunError, match="but a local model gives"):
        bounds.check_value_within_bound(certificate, bound)


@pytest.mark.parametrize(
    "formula",
    [
        "|E00 - E11|^(1/100) + |E01|^(1/4)",
        "p(00|00)^(1/100)",
        "1e30 (p(a=b|0,0) + p(a!=b|0,0) - 1) + E11",
        "sum_{a,b} p(a,b|0,0) log(p(a,b|0,0))",
        "-log(p(00|00)) + 1/p(11|11)",
        "p(a=0|b=0,x=0,y=0)",
        "E00^999 + exp(-600 E11)",
        "(1e-200 E00)(1e-200 E11)",
    ],
)
def test_rounding_error_is_not_reported_as_disagreement(formula):
    expression, _ = read_expression(formula, BELL, {})
    for seed, concentration in itertools.product(range(3), (0.01, 1)):
        model = nl.LocalModel.random(BELL, 2, seed=seed, concentration=concentration)
        _, certificate = bounds.certify_value(model, expression, 1e-11)
        assert nl.verify(certificate).valid


def test_a_stored_run_is_checked_against_its_certificate(tmp_path):
    run = nl.maximize("chsh").save(tmp_path / "run")
    other = nl.maximize("3 E00", BELL).certificate
    (run / "certificate.json").write_text(json.dumps(other))
    with pytest.raises(nl.InputError, match="another model or expression"):
        nl.load(run)


def test_interrupt_keeps_the_best_model():
    def raise_interrupt(fraction, status):
        raise KeyboardInterrupt

    with pytest.raises(nl.Interrupted) as interruption:
        nl.maximize("bilocal", progress=raise_interrupt)
    assert (
        interruption.value.result.interrupted
        and nl.verify(interruption.value.result.certificate).valid
    )


def test_command_accepts_every_form_of_expression(cli, tmp_path):
    rows = [f"{a},{b},{x},{y},{(-1) ** (a + b + x * y)}" for a, b, x, y in np.ndindex(2, 2, 2, 2)]
    (tmp_path / "chsh.csv").write_text("\n".join(["a,b,x,y,coefficient", *rows]))
    (tmp_path / "functions.py").write_text(
        "def both(p, k):\n    return k * p[0, 0, 0, 0] - p[0, 0, 1, 1]"
    )
    for arguments in (
        ["chsh"],
        ["-E11 + E00 + E01 + E10"],
        ["-p(a=b|0,0) + k p(0,0|1,1)", "-pk=2"],
        ["sum_{x} p(a=b|x,x) - 1", "--outputs", "3", "--settings", "3"],
        [tmp_path / "chsh.csv"],
        [f"{tmp_path / 'functions.py'}:both", "-p", "k=2"],
    ):
        report = cli.run_json("maximize", *arguments, "--network", "bell")
        assert report["value"] == report["upper_bound"] == 2
    assert "For another network" in cli.get_refusal("maximize", "all-equal", "--outputs", "3")
    assert "does not exist" in cli.get_refusal("maximize", "missing.csv")
    assert "Did you mean 'i3322'" in cli.get_refusal("maximize", "i3222")


def test_run_can_be_verified_plotted_and_exported(cli, tmp_path):
    run = tmp_path / "run"
    file = tmp_path / "value.json"
    cli.run_json("maximize", "bonet", "--out", run, "--certificate", file)
    assert "reaches 2." in cli.run("verify", file).stdout
    assert len(cli.run_json("plot", run)["files"]) == 2
    assert cli.run_json("export", run, "--to", tmp_path / "served")["version"] == 1


def test_nonlinear_maximum_can_be_pickled():
    result = nl.maximize("abs(E00) * E11", nl.builtin_network("bell"), effort="quick")
    assert pickle.loads(pickle.dumps(result)).value == result.value == pytest.approx(1)
