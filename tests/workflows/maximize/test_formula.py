from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.certificates.verifier.expression import enclose_expression
from tfnetlocal.workflows.maximize.formula import parse_formula
from tfnetlocal.workflows.maximize.reading import read_expression, trace_function

BELL = nl.builtin_network("bell")
TRIANGLE = nl.builtin_network("triangle")
SIGN = np.array([1, -1])


def sample_table(network, seed=0):
    return nl.LocalModel.random(network, 3, seed=seed, concentration=0.4).probabilities()


def compute_correlators(p):
    return np.einsum("a,b,abxy->xy", SIGN, SIGN, p)


def compute_chsh(p):
    return (compute_correlators(p) * [[1, 1], [1, -1]]).sum()


@pytest.mark.parametrize(
    ("text", "compute_expected"),
    [
        ("<A0 B0> + <A0 B1> + <A1 B0> - <A1 B1>", compute_chsh),
        ("⟨A₀B₀⟩+⟨A_0 B_1⟩+<A_{1}*B0>−⟨A1B1⟩", compute_chsh),
        ("E(0,0) + E01 + E_10 - E_{11}", compute_chsh),
        ("Σ (-1)^(xy) ⟨AₓB_y⟩", compute_chsh),
        ("sum_{a,b,x,y} (-1)**(a+b+x*y) p(ab|xy)", compute_chsh),
        ("2 sum_{x,y} P(a ⊕ b = x y | x, y) - 4", compute_chsh),
        ("2 sum(p((a + b) % 2 == x*y | x=x, y=y)) - 4", compute_chsh),
        ("p(0,1|1,0) + p(10|01)", lambda p: p[0, 1, 1, 0] + p[1, 0, 0, 1]),
        ("p_B(1|0) - 2p(a=1|x=1)", lambda p: p[:, 1, 0, 0].sum() - 2 * p[1, :, 1, 0].sum()),
        ("p(b=1|1) + <A|1,0>", lambda p: p[:, 1, 0, 1].sum() + SIGN @ p[:, :, 1, 0].sum(1)),
        ("p(a=0 | b=1, x=0, y=1)", lambda p: p[0, 1, 0, 1] / p[:, 1, 0, 1].sum()),
        (
            "-E00^2 + 2^-1 - 1/2 E11²",
            lambda p: 0.5 - compute_correlators(p).diagonal() ** 2 @ [1, 0.5],
        ),
        (
            "I = E00 - 1; 2|I| + √|I|",
            lambda p: 2 * (i := 1 - compute_correlators(p)[0, 0]) + i**0.5,
        ),
        (
            "max(E00, E01, -1) min(E10, E11)",
            lambda p: max(compute_correlators(p)[0]) * min(compute_correlators(p)[1]),
        ),
        ("-sum_{a,b} p(a,b|0,0) log2(p(a,b|0,0))", lambda p: -(p * np.log2(p))[..., 0, 0].sum()),
        (
            "sqrt(2) exp(E00) + sum_{k=1..3} k",
            lambda p: 2**0.5 * np.exp(compute_correlators(p)[0, 0]) + 6,
        ),
    ],
)  # fmt: skip
def test_formula_has_the_expected_value_enclosure_and_gradient(text, compute_expected):
    expression = parse_formula(text, BELL, {})
    p = sample_table(BELL)
    assert expression(p) == pytest.approx(compute_expected(p), abs=1e-12)
    low, high = enclose_expression(expression.to_json(), p)
    assert float(low) == pytest.approx(compute_expected(p), abs=1e-12) and 0 <= high - low < 1e-45
    step = 1e-6 * (sample_table(BELL, 1) - p)
    directional_derivative = (expression.compute_gradient(p) * step).sum()
    assert directional_derivative == pytest.approx(
        (compute_expected(p + step) - compute_expected(p - step)) / 2, abs=1e-12
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "cannot be read"),
        ("E00 + E01 <= 2", "one side"),
        ("E00 +", "ends too soon"),
        ("<A0 D0>", "parties: A, B"),
        ("p(0,1)", "setting of A and B must be given"),
        ("p(0|0,0)", "outputs of A, B"),
        ("p(2,1|0,0)", "outputs 0 to 1"),
        ("p(a=2|0)", "never equal"),
        ("sum_{a} p(a=1|0,0)", "must name an output"),
        ("sum_x <A_{x+1} B0>", "settings 0 to 1"),
        ("<A0 A1>", "one setting"),
        ("sin(E00)", "'sin'"),
        ("E00 2", "operator is missing"),
        ("E00 / 0", "divides by zero"),
        ("9^9^9 E00", "too large"),
        ("sum_{k=0..999999} E00", "at most"),
        ("<A99999999 B0>", "too large"),
        ("(-" * 3000 + "E00" + ")" * 3000, "too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_formula_raises_a_specific_error(text, message):
    with pytest.raises(nl.InputError, match=message):
        parse_formula(text, BELL, {})


def test_network_is_resized_to_the_settings_in_the_formula():
    expression = parse_formula("p(b=0|2)", nl.builtin_network("instrumental"), {})
    p = sample_table(expression.network)
    assert p.shape == (2, 2, 3) and expression(p) == pytest.approx(p[:, 0, 2].sum())


def test_named_expressions_have_their_values_on_quantum_targets():
    def evaluate_named(name, target):
        return read_expression(name, None, {})[0](target.probabilities)

    assert evaluate_named("all-equal", nl.catalog.elegant()) == pytest.approx(25 / 64)
    assert evaluate_named("bilocal", nl.catalog.swapping()) == pytest.approx(2**0.5)
    assert evaluate_named("chsh", nl.catalog.chsh()) == pytest.approx(8**0.5)


def compute_all_equal(p, xp):
    """The all-equal expression as its authors define it."""
    distinct_counts = np.array([len({*index}) for index in np.ndindex(4, 4, 4)]).reshape(4, 4, 4)
    masks = [(distinct_counts == count) * 1.0 for count in (1, 2, 3)]
    means = sum(mask * xp.sum(p * mask) / mask.sum() for mask in masks)
    return xp.sum(p * masks[0]) - 5.211 * xp.sum(xp.square(p - means))


def test_functions_in_numpy_and_keras_give_the_formulas_exact_coefficients():
    import keras

    expected = read_expression("all-equal", None, {})[0].expand_coefficients()
    assert expected.quadratic[0, 0] == -Fraction("5.211") * 3 / 4
    for xp in (np, keras.ops):
        actual = trace_function(
            lambda p, xp=xp: compute_all_equal(p, xp), TRIANGLE
        ).expand_coefficients()
        assert all(np.all(left == right) for left, right in zip(actual, expected, strict=True))


def test_tensorflow_graph_is_traced_exactly():
    import tensorflow as tf

    matrix = tf.constant(np.random.default_rng(0).normal(size=(16, 16)), tf.float32)

    def compute_value(p):
        flat = tf.reshape(tf.transpose(p, [2, 0, 3, 1]), [-1, 1])
        gathered = tf.concat([tf.gather(flat, [3, 1])[:, 0], tf.stack([p[0, 1, 1, 0], 0.5])], 0)
        signed = tf.einsum("abxy,a->bx", p, tf.cast(SIGN, p.dtype))
        return (
            tf.reduce_max(tf.matmul(matrix, flat, transpose_a=True))
            + tf.reduce_prod(gathered) / tf.sqrt(tf.reduce_mean(tf.abs(signed)))
            - tf.reduce_sum(tf.where(SIGN > 0, p[::-1, ..., 0], 0.0) ** 3)
        )

    expression = trace_function(compute_value, BELL)
    p = sample_table(BELL)
    assert expression.steps
    assert expression(p) == pytest.approx(
        compute_value(tf.constant(p, tf.float32)).numpy(), rel=1e-5
    )


def test_function_that_branches_on_the_table_is_rejected():
    with pytest.raises(nl.InputError):
        trace_function(lambda p: p[0, 0, 0] if p[1, 1, 1] > 0.5 else p[2, 2, 2], TRIANGLE)
