import numpy as np
import pytest
from scipy.optimize import OptimizeResult

from tfnetlocal import Behavior, InputError, RunError, builtin_network, catalog
from tfnetlocal.certificates.attempt import ProofAttempt
from tfnetlocal.certificates.prover import prove

BELL = builtin_network("bell")


def test_counts_are_undecided():
    counts = np.rint(catalog.chsh().probabilities * 1000)
    measured = Behavior.from_counts(counts, BELL)
    for proof in map(prove, [measured, measured.with_noise(0.9)]):
        assert proof.verdict == "undecided"
        assert "finite sample" in str(proof)


def test_signaling_table_is_undecided():
    a, b, x, _ = np.indices(BELL.shape)
    proof = prove(Behavior(((a == 0) & (b == x)).astype(int), BELL))
    assert proof.verdict == "undecided"
    assert "signals" in str(proof)


@pytest.mark.parametrize("target", [catalog.chsh(), catalog.ghz()], ids=["bell", "network"])
def test_timeout_is_undecided(target, tmp_path):
    proof = prove(target, time_limit=1e-9)
    assert proof.verdict == "undecided"
    assert "out of time" in proof.tried[-1]
    with pytest.raises(RunError, match="no certificate"):
        proof.save(tmp_path / "proof.json")


def test_solver_failure_is_undecided(monkeypatch):
    failure = OptimizeResult(success=False, message="", status=2)
    monkeypatch.setattr("scipy.optimize.linprog", lambda *args, **kwargs: failure)
    proof = prove(catalog.chsh())
    assert proof.verdict == "undecided"
    assert "linear program failed" in proof.tried[0]


def test_entanglement_swapping_just_outside_the_bilocal_set_is_nonlocal():
    a, b, c, x, y, z = np.indices((2,) * 6)
    correlators = np.where(y, 0.3 * (-1) ** (x + z), 0.3)  # √I + √J = 1.095
    target = Behavior((1 + (-1) ** (a + b + c) * correlators) / 8, builtin_network("bilocal"))
    assert prove(target).verdict == "nonlocal"


def test_undecided_proof_suggests_next_step(monkeypatch):
    monkeypatch.setattr(ProofAttempt, "fit_model", lambda *_: None)
    proof = prove(catalog.w(0.615), effort="quick")
    assert proof.verdict == "undecided"
    assert "--effort normal" in proof.advice


def test_interrupt_returns_partial_proof():
    def interrupt_at_first_model(fraction, status):
        if status == "first guess":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as exception_info:
        prove(catalog.ghz(0.3), copies=2, progress=interrupt_at_first_model)
    proof = exception_info.value.result
    assert proof.verdict == "undecided"
    assert "no contradiction" in proof.tried[0]
    assert proof.tried[-1] == "interrupted"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"effort": "hard"}, "effort"), ({"time_limit": 0}, "positive"), ({"seed": -1}, "seed")],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        prove(catalog.chsh(), **options)
