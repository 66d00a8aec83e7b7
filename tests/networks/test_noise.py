from fractions import Fraction

import numpy as np
import pytest

from tfnetlocal import Behavior, InputError, LocalModel, born, builtin_network, catalog
from tfnetlocal.core.operators import observable

Z = np.diag([1, -1])
X = np.array([[0, 1], [1, 0]])
INSTRUMENTAL = builtin_network("instrumental")


def compute_chsh_value(behavior):
    a, b, x, y = np.indices((2,) * 4)
    return np.sum((-1) ** (a + b + x * y) * behavior.probabilities)


@pytest.mark.parametrize(("first", "second"), [(0.9, 0.9), (1, 0.7), (0.82843, 0.82843)])
def test_chsh_with_lost_particles_has_its_closed_form(first, second):
    expected = first * second * 8**0.5 + 2 * (1 - first) * (1 - second)
    binned = catalog.chsh(detection_A=first, detection_B=second, lost=0)
    assert compute_chsh_value(binned) == pytest.approx(expected)
    extra = catalog.chsh(detection={"A": first, "B": second})
    assert extra.probabilities[2, 2, 0, 0] == pytest.approx((1 - first) * (1 - second))
    assert extra.relabelled({"A": [0, 1, 0], "B": [0, 1, 0]}).distance(binned) < 1e-15
    assert catalog.chsh().with_noise(detection_A=first, detection_B=second).distance(extra) < 1e-15


def test_perfect_detectors_keep_the_extra_output_so_that_a_sweep_has_one_network():
    assert catalog.chsh(detection_B=1).network.shape == (2, 3, 2, 2)


def test_dephasing_shrinks_only_the_xx_correlation():
    assert compute_chsh_value(catalog.chsh(dephasing=0.2)) == pytest.approx(2**0.5 * (1 + 0.8**2))


def test_each_source_has_its_own_visibility():
    separate = catalog.swapping(visibility_left="1/2", visibility_right="49/50")
    assert np.all(separate.exact == catalog.swapping("7/10").exact)
    assert catalog.target("swapping", separate.origin.parameters).distance(separate) == 0
    assert "ρ of left becomes" in catalog.swapping(visibility={"left": 0.5}).describe()


@pytest.mark.parametrize("name", ["ghz", "elegant"])
@pytest.mark.parametrize("first", [{}, {"visibility": 0.5}])
def test_added_noise_is_never_labeled_as_the_catalog_parameter(name, first):
    noisy = Behavior.from_json(catalog.target(name, first).with_noise(0.5).to_json())
    assert (
        str(noisy.origin)
        == f"{catalog.target(name, first).origin} with added noise (visibility=0.5)"
    )
    assert not noisy.origin.catalog
    assert not noisy.origin.parameters
    assert "whole table" in noisy.origin.noise[-1]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "transform",
    [
        lambda behavior: behavior.with_noise(0.3, 0.8),
        lambda behavior: behavior.with_noise(detection=0.1),
        lambda behavior: behavior.with_noise(detection_A=0.2, lost=1),
        lambda behavior: behavior.relabelled({"A": [0, 0, 0, 1], "C": [1, 0, 1, 0]}),
    ],
)
def test_the_true_table_stays_within_the_precision(seed, transform):
    reference = LocalModel.random(builtin_network("triangle"), 3, seed=seed).behavior()
    rounded = transform(Behavior(reference.probabilities.round(4), reference.network))
    assert rounded.precision.kind == "decimals"
    error = np.abs(rounded.probabilities - transform(reference).probabilities).max()
    assert error <= rounded.precision.radius


def test_relabeling_keeps_counts_and_fractions():
    counts = Behavior.from_counts(np.arange(1, 17), builtin_network("bell"))
    assert np.all(counts.relabelled({"B": [1, 0]}).counts == counts.counts[:, ::-1])
    halves = catalog.elegant().relabelled(dict.fromkeys("ABC", (0, 0, 1, 1)))
    assert halves.exact[0, 0, 0] == Fraction(2 * 25 + 6, 256)


def test_a_child_receives_the_noisy_output_of_its_parent():
    copies = [[np.eye(2), np.zeros((2, 2))], [np.zeros((2, 2)), np.eye(2)]]
    measurements = {"A": observable([Z, X]), "B": copies}
    behavior = born(
        INSTRUMENTAL, states=np.eye(4) / 4, measurements=measurements, detection_A=0.5, lost_A=0
    )
    assert behavior.probabilities[:, :, 0] == pytest.approx(np.diag([0.75, 0.25]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: catalog.chsh(lost=0), "requires `detection`"),
        (lambda: catalog.chsh(detection=0.9, lost=3), "from 0 to 1, or 2"),
        (lambda: catalog.chsh(detection_C=0.9), "Unknown chsh parameter"),
        (lambda: catalog.chsh(detection={"A": 0.9}, detection_A=0.8), "twice"),
        (lambda: catalog.ghz().with_noise(dephasing=0.1), "bare table"),
        (lambda: catalog.ghz().relabelled({"A": [1, 2]}), "counting from 0"),
        (lambda: Behavior([0.25] * 8, INSTRUMENTAL).relabelled({"A": [0, 0]}), "B sees"),
        (lambda: Behavior([0.25] * 8, INSTRUMENTAL).with_noise(detection=0.9), "B sees"),
    ],
)
def test_invalid_noise_raises_input_error(build, message):
    with pytest.raises(InputError, match=message):
        build()
