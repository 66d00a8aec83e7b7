from fractions import Fraction

import numpy as np
import pytest

from tfnetlocal import InputError, born, builtin_network, catalog
from tfnetlocal.core.operators import basis


@pytest.mark.parametrize("v", [Fraction(1), Fraction(41, 50), Fraction(1, 3)])
def test_elegant_equals_its_polynomials_exactly(v):
    by_distinct_outputs = {
        1: 4 + 9 * v + 9 * v**2 + 3 * v**3,
        2: 4 + v - 3 * v**2 - v**3,
        3: 4 - 3 * v + 3 * v**2 + v**3,
    }
    for outputs, probability in np.ndenumerate(catalog.elegant(visibility=v).exact):
        assert 256 * probability == by_distinct_outputs[len(set(outputs))]


def test_elegant_follows_from_the_tetrahedron_kets():
    kets = []
    for x, y, z in np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / 3**0.5:
        phases = np.exp(np.array([-0.5j, 0.5j]) * np.arctan2(y, x))
        up = np.sqrt([(1 + z) / 2, (1 - z) / 2]) * phases
        down = np.sqrt([(1 - z) / 2, (1 + z) / 2]) * phases * [1, -1]
        kets.append(((3**0.5 + 1) * np.kron(up, down) + (3**0.5 - 1) * np.kron(down, up)) / 8**0.5)
    singlet = np.array([0, 1, -1, 0]) / 2**0.5
    noise = {"visibility": 0.9, "efficiency": 0.8}
    from_kets = born(
        builtin_network("triangle"), states=singlet, measurements=basis(kets=kets), **noise
    )
    assert from_kets.distance(catalog.elegant(**noise)) < 1e-15


def test_fritz_closed_form():
    expected = np.zeros((4, 4, 4))
    for a, b, x, y in np.ndindex(2, 2, 2, 2):
        expected[2 * a + x, 2 * b + y, 2 * x + y] = (
            1 - 0.8 * (-1) ** (a + b + x * y) / 2**0.5
        ) / 16
    np.testing.assert_allclose(catalog.fritz(0.8).probabilities, expected, atol=1e-15)


def test_renou_check_values():
    table = catalog.renou(u2=0.7).probabilities
    assert np.sum(table == 0) == 44
    assert table[0, 1, 2] == pytest.approx(0.7 / 8)
    np.testing.assert_allclose(table, table.transpose(1, 2, 0), atol=1e-15)


def test_chsh_reaches_tsirelson_and_mermin_reaches_four():
    a, b, x, y = np.indices((2,) * 4)
    assert np.sum((-1) ** (a + b + x * y) * catalog.chsh().probabilities) == pytest.approx(8**0.5)
    correlators = np.einsum("a,b,c,abcxyz->xyz", *[[1, -1]] * 3, catalog.mermin().probabilities)
    assert correlators[0, 0, 0] - correlators[0, 1, 1] - correlators[1, 0, 1] - correlators[
        1, 1, 0
    ] == pytest.approx(4)


def test_classical_tables_are_exact():
    assert catalog.ghz("2/5").exact[1, 1, 1] == Fraction(1, 5) + Fraction(3, 40)
    assert catalog.w(0.6).exact[0, 1, 0] == Fraction(1, 5) + Fraction(1, 20)
    assert catalog.correlators(0.2, -0.2, -0.6).distance(catalog.w(0.6)) == 0
    assert catalog.symmetric("25/64", "9/64").distance(catalog.elegant()) == 0


@pytest.mark.parametrize("name", catalog.TARGETS)
def test_zero_efficiency_gives_uniform_outputs(name):
    assert np.ptp(catalog.target(name, {"efficiency": 0}).probabilities) < 1e-15


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("elegent", {}, "Did you mean 'elegant'"),
        ("fritz", {"visiblity": 1}, "Did you mean 'visibility'"),
        ("fritz", {"visibility": 1.2}, "between 0 and 1"),
        ("fritz", {"visibility": "nan"}, "must be a number"),
        ("fritz", {"visibility": "1e999999999"}, "must be a number"),
        ("cglmp", {"d": 2.5}, "whole number"),
        ("symmetric", {"s111": 0.7, "s112": 0.7}, "at most 1"),
    ],
)
def test_invalid_names_and_parameters_raise_input_error(name, values, message):
    with pytest.raises(InputError, match=message):
        catalog.target(name, values)


@pytest.mark.parametrize("u2", ["25/34", "49/65", "16/25"])
def test_renou_is_rational_where_uv_is(u2):
    table = catalog.renou(u2)
    assert table.precision.kind == "exact"
    assert table.exact[0, 1, 2] == Fraction(u2) / 8
    assert np.sum(table.exact == 0) == 44


def test_an_irrational_table_is_enclosed_with_exact_zeros():
    assert catalog.fritz().exact is None
    enclosure = catalog.enclosure("fritz")
    assert np.sum(enclosure.center == 0) == 48
    assert (enclosure.surds[1][0, 0, 0], enclosure.surds[2][0, 0, 0]) == (
        Fraction(1, 16),
        Fraction(-1, 32),
    )
    low, high = (enclosure.center[0, 0, 0] + sign * enclosure.radius for sign in (-1, 1))
    assert (2 - 32 * high) ** 2 < 2 < (2 - 32 * low) ** 2
    assert enclosure.radius < 1e-30


@pytest.mark.parametrize("d", [2, 3, 5])
def test_cglmp_follows_from_the_fourier_bases(d):
    levels = np.arange(d)

    def build_bases(sign, shifts):
        phases = np.array([np.outer(sign * levels + shift, levels) for shift in shifts])
        return basis(kets=np.exp(2j * np.pi / d * phases) / d**0.5)

    noise = {"visibility": 0.9, "dephasing": 0.2, "detection_A": 0.8}
    expected = born(
        builtin_network("bell").resized(d),
        states=np.eye(d).ravel() / d**0.5,
        measurements={"A": build_bases(1, (0, 0.5)), "B": build_bases(-1, (0.25, -0.25))},
        **noise,
    )
    assert catalog.cglmp(d, **noise).distance(expected) < 1e-14
    assert 0 < catalog.enclosure("cglmp", {"d": d}).radius < 1e-30


def test_elegant_swapping_follows_from_the_generalized_kets():
    phase = np.exp(1j * np.arccos(5**0.5 / 3))
    kets = []
    for x, y, z in np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / 3**0.5:
        phases = np.exp(np.array([-0.5j, 0.5j]) * np.arctan2(y, x))
        up = np.sqrt([(1 + z) / 2, (1 - z) / 2]) * phases
        down = np.sqrt([(1 - z) / 2, (1 + z) / 2]) * phases * [1, -1]
        kets.append((3**0.5 + phase) * np.kron(up, down) + (3**0.5 - phase) * np.kron(down, up))
    paulis = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
    outer_kets = np.linalg.eigh(-paulis)[1].conj()
    singlet = np.array([[0, 1], [-1, 0]]) / 2**0.5
    central_kets = np.reshape(kets, (4, 2, 2)).conj() / 8**0.5
    amplitudes = np.einsum(
        "xia,ij,bjk,kl,zlc->abcxz", outer_kets, singlet, central_kets, singlet, outer_kets
    )
    table = catalog.elegant_swapping().probabilities
    np.testing.assert_allclose(table, np.abs(amplitudes) ** 2, atol=1e-15)
