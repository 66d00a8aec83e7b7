import json
from fractions import Fraction

import numpy as np
import pytest

from tests.paths import STORED
from tfnetlocal import InputError, LocalModel, Network, builtin_network, catalog, prove, verify
from tfnetlocal.certificates.inflation.bound import prove_upper_bound
from tfnetlocal.certificates.inflation.witness import Witness, build_witness_json

TRIANGLE = builtin_network("triangle").resized(2)
RELEASE_2 = STORED / "0.2.0"


@pytest.fixture(scope="module")
def witness():
    return prove(catalog.swapping(0.9)).witness


def test_quadratic_witness_separates_target_from_local_models(witness):
    assert witness.degree == 2
    assert witness(catalog.swapping(0.9)) > witness.bound >= witness(catalog.swapping(0.707))
    for seed in range(50):
        model = LocalModel.random(witness.network, 2, seed=seed, concentration=0.1)
        assert witness(model.probabilities()) <= witness.bound
    with pytest.raises(InputError, match="must be on"):
        witness(catalog.ghz())


def test_load_verifies_the_witness(witness, tmp_path):
    for index, original in enumerate([witness, prove(catalog.chsh()).witness]):
        path = original.save(tmp_path / f"{index}.json")
        assert str(Witness.load(path)) == str(original)
        record = json.loads(path.read_text())
        for change in ({"bound": type(record["bound"])(1)}, {"format": 99}, {"kind": "fit"}):
            path.write_text(json.dumps(record | change))
            with pytest.raises(InputError, match="not a valid witness"):
                Witness.load(path)


def test_witness_prints_its_polynomial():
    assert str(prove(catalog.chsh()).witness) == "⟨A0 B0⟩ +⟨A0 B1⟩ +⟨A1 B0⟩ -⟨A1 B1⟩ ≤ 2"
    a, b, c = (-1) ** np.indices(TRIANGLE.shape).reshape(3, -1)
    form = 2 * np.outer(a * b, c**0) - np.outer(c, c) + 3 * np.outer(b, a)
    record = {"coefficients": form.tolist(), "bound": "7/2"}
    printed = str(Witness(build_witness_json(TRIANGLE, "quadratic", record)))
    assert printed == "2⟨A B⟩ +3⟨A⟩⟨B⟩ -⟨C⟩² ≤ 3.5"
    coefficients = np.zeros((2, 2, 2, 2), int)
    coefficients[0, 1, 1, 0] = -2
    record = {"coefficients": coefficients.tolist(), "bound": 0}
    assert str(Witness(build_witness_json(builtin_network("bell"), "inequality", record))) == (
        "-2p(01|10) ≤ 0"
    )


def test_covariance_bound_is_tight():
    """⟨A⟩ − ⟨A⟩² is at most 1/4; two independent copies without squares allow 2."""
    a = (-1) ** np.indices(TRIANGLE.shape)[0].astype(object)
    bound = prove_upper_bound(
        TRIANGLE, a, -np.outer(a, a), constant=1, effort="quick", attained_value=1.25
    )
    assert 0 <= bound.value - Fraction(5, 4) < 1e-4


def test_bound_uses_independence_of_unconnected_parties():
    """⟨AC⟩ − ⟨A⟩⟨C⟩ is 0 on a chain; a common source would allow 1."""
    chain = Network({"left": ["A", "B"], "right": ["B", "C"]}, 2)
    a, _, c = (-1) ** np.indices(chain.shape).astype(object)
    assert 0 <= prove_upper_bound(chain, a * c, -np.outer(a, c), effort="quick").value < 1e-4


@pytest.mark.parametrize("name", ["inequality", "quadratic"])
def test_inequality_certificate_loads_as_witness(name, tmp_path):
    path = RELEASE_2 / f"certificates/{name}.json"
    certificate = json.loads(path.read_text())
    witness = Witness.load(path)
    assert witness.bound == Fraction(certificate["bound"])
    assert verify(witness.save(tmp_path / "witness.json")).bound == witness.bound
    tampered_path = tmp_path / "changed.json"
    tampered_path.write_text(json.dumps(certificate | {"network": TRIANGLE.resized(3).to_json()}))
    assert Witness.load(tampered_path).network == witness.network
    tampered_path.write_text(json.dumps(certificate | {"bound": type(certificate["bound"])(1)}))
    with pytest.raises(InputError, match="not a valid witness"):
        Witness.load(tampered_path)


def test_load_rejects_certificate_without_inequality():
    with pytest.raises(InputError, match="`verify` checks it"):
        Witness.load(RELEASE_2 / "certificates/inflation.json")


@pytest.mark.parametrize(
    "name",
    [
        "witnesses/inequality.json",
        "witnesses/quadratic.json",
        "maximum-on-triangle/upper-bound.json",
    ],
)
def test_witness_with_lowered_bound_is_rejected(name):
    record = json.loads((RELEASE_2 / name).read_text())
    verification = verify(RELEASE_2 / name)
    assert (verification.valid, verification.verdict) == (True, None)
    assert verification.to_json()["bound"] == str(record["bound"])
    assert str(verification).startswith("Valid witness")
    assert not verify(record | {"bound": type(record["bound"])(0)})
    assert not verify(record | {"method": "model"})


@pytest.mark.parametrize(
    ("name", "family"), [("inequality", catalog.chsh), ("quadratic", catalog.ghz)]
)
def test_witness_proves_only_a_violating_target(name, family):
    path = RELEASE_2 / f"witnesses/{name}.json"
    verification = verify(path, target=family(0.9))
    assert verification.verdict == "nonlocal"
    assert verification.robustness_radius > 0
    assert "does not violate" in verify(path, target=family(0.3)).reason
    assert "about the network" in verify(path, target=catalog.elegant()).reason
