"""Unambiguous notation has its conventional meaning, and ambiguous notation is rejected."""

import re
from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.workflows.maximize.catalog import EXPRESSIONS
from tfnetlocal.workflows.maximize.formula import parse_formula
from tfnetlocal.workflows.maximize.reading import read_expression
from tfnetlocal.workflows.maximize.syntax import format_expression

BELL = nl.builtin_network("bell")
NETWORKS = {
    **{name: nl.builtin_network(name) for name in ("bell", "bell-3", "instrumental", "star-2")},
    "triangle": nl.builtin_network("triangle").resized(2),
    "qutrits": BELL.resized(3),
    "named": nl.Network({"source": ["Alice", "B1"]}, 2, settings=3),
    "spaced": nl.Network({"source": ["Lab 1", "Lab 2"]}, 2, settings=2),
}
SIGN = np.array([1, -1])


def sample_table(network, seed=0):
    return nl.LocalModel.random(network, 3, seed=seed, concentration=0.4).probabilities()


def assert_printed_formula_is_equivalent(expression, network):
    reparsed = parse_formula(expression.formula, network, {})
    assert (reparsed.network, reparsed.result) == (expression.network, expression.result)
    table = sample_table(expression.network)
    assert reparsed.steps == expression.steps and reparsed(table) == expression(table)


@pytest.mark.parametrize(
    ("text", "compute_expected"),
    [
        ("2E00+E01+E10-E11", lambda e: 2 * e[0, 0] + e[0, 1] + e[1, 0] - e[1, 1]),
        ("0.5E10-0.5E11", lambda e: (e[1, 0] - e[1, 1]) / 2),
        ("1/2E00+1/2E11", lambda e: (e[0, 0] + e[1, 1]) / 2),
        ("2E11^2 + √2E10", lambda e: 2 * e[1, 1] ** 2 + 2**0.5 * e[1, 0]),
        ("3E00E11", lambda e: 3 * e[0, 0] * e[1, 1]),
        ("1e-3E11 + 1E-3 E00", lambda e: (e[0, 0] + e[1, 1]) / 1000),
        ("2E2 E00 + 1E+01*E11 + 1e01", lambda e: 200 * e[0, 0] + 10 * e[1, 1] + 10),
        ("1/2 E00 + 1/√2 (E01 + 1)", lambda e: e[0, 0] / 2 + (e[0, 1] + 1) / 2**0.5),
        ("sum 1/4 (-1)^(x y) E(x,y)", lambda e: (e.sum() - 2 * e[1, 1]) / 4),
        ("|E00||E11| + √|E01| √|E01|", lambda e: abs(e[0, 0] * e[1, 1]) + abs(e[0, 1])),
        ("<B A|0,1> + 2<B A|10>", lambda e: e[1, 0] + 2 * e[0, 1]),
        ("sum_{x,y} x <B A|y,x>", lambda e: e[1].sum()),
        ("sum_{x,y} x (2 p(b=a|x,y) - 1)", lambda e: e[1].sum()),
        ("sum_{k=0..2} 2^k k^2 E00", lambda e: 18 * e[0, 0]),
    ],
)
def test_correlator_notation_has_its_conventional_meaning(text, compute_expected):
    table = sample_table(BELL)
    expression = parse_formula(text, BELL, {})
    correlators = np.einsum("a,b,abxy->xy", SIGN, SIGN, table)
    assert expression(table) == pytest.approx(compute_expected(correlators), abs=1e-12)
    assert_printed_formula_is_equivalent(expression, BELL)


@pytest.mark.parametrize(
    ("network_name", "text", "compute_expected"),
    [
        ("bell", "p_BA(01|01)", lambda p: p[1, 0, 1, 0]),
        ("bell", "p(b=0,a=1|0,1)", lambda p: p[1, 0, 1, 0]),
        ("bell", "p_BA(01|x=0,y=1)", lambda p: p[1, 0, 0, 1]),
        ("bell", "p_A(0|10)", lambda p: p[0, :, 1, 0].sum()),
        ("bell", "sum_{x,y} x p_A(0|xy)", lambda p: p[0, :, 1].sum()),
        ("bell-3", "p_CAB(011|100)", lambda p: p[1, 1, 0, 0, 0, 1]),
        ("bell-3", "p_CA(01|10)", lambda p: p[1, :, 0, 0, 0, 1].sum()),
        ("bell-3", "p_CA(01|100)", lambda p: p[1, :, 0, 1, 0, 0].sum()),
        ("star-2", "p_CBA(001|01)", lambda p: p[1, 0, 0, 1, 0]),
        ("instrumental", "2E1", lambda p: 2 * SIGN @ p[..., 1] @ SIGN),
        ("triangle", "1E10 p(a+b+c=1)", lambda p: 1e10 * (p[1, 0, 0] + p[0, 1, 0] + p[0, 0, 1])),
        ("qutrits", "p(a==b+1|0,0)", lambda p: p[1, 0, 0, 0] + p[2, 1, 0, 0]),
        ("qutrits", "p(a=(b+1)%3|0,0)", lambda p: p[[1, 2, 0], [0, 1, 2], 0, 0].sum()),
        ("qutrits", "p(xor(a,b)=3|0,0)", lambda p: p[1, 2, 0, 0] + p[2, 1, 0, 0]),
        ("spaced", "p(01|10) + 0 E01", lambda p: p[0, 1, 1, 0]),
    ],
)
def test_outputs_and_settings_are_assigned_to_the_correct_parties(
    network_name, text, compute_expected
):
    network = NETWORKS[network_name]
    table = sample_table(network)
    expression = parse_formula(text, network, {})
    assert expression(table) == pytest.approx(compute_expected(table))
    assert_printed_formula_is_equivalent(expression, network)


@pytest.mark.parametrize(
    ("network_name", "text"),
    [
        *(
            ("bell", text)
            for text in (
                *("E00/2√2", "1/2√2 E00", "E00/2 E11", "w=3; 1/2w E00", "1/2(1+√2) E00"),
                *("p(00|00)/p_A(0|0)p_B(0|0)", "1E10 E00", "E00*2E11", "w=1E10; w E00"),
                *("e=3; 2e-1 + E00", "|E00|^1/2", "√1/2 E00", "w=3; √2w E00", "1½ E00"),
                *("log p(00|00) p(11|00)", "log p(00|00)^2", "k=3; 2^2k E00"),
                *("p(a^b=0|0,0)", "p(a^1=b|0,0)", "sum (-1)^(x^y) E(x,y)", "p(a+b=0|0,0)"),
                *("p(a+b%2=0|0,0)", "sum p(a+b=xy%2|x,y)", "x=2; y=3; xy^2 E00"),
                *("p(b=a|0,1)", "p(b=0|a=1,0,1)", "sum x <B A|x,y>"),
            )
        ),
        ("qutrits", "p(a=b+1|0,0)"),
        ("qutrits", "p(a!=b+1|0,0)"),
    ],
)
def test_ambiguous_formula_is_rejected_with_two_valid_suggestions(network_name, text):
    network = NETWORKS[network_name]
    with pytest.raises(nl.InputError, match="ambiguous") as error:
        parse_formula(text, network, {})
    source, *spellings = re.findall("`(.+?)`", str(error.value))
    if "settings of" in str(error.value):
        source = re.search(r"0,1|x,y", source)[0]
    first, second = (
        parse_formula(text.replace(source, spelling), network, {}) for spelling in spellings
    )
    assert not first.is_equivalent(second)


@pytest.mark.parametrize(
    ("network_name", "text", "message"),
    [
        ("bell", "sum_{k=3..1} E00", "k=1..3"),
        ("bell", "sum_{x,y=0..0} E(x,y)", "own range"),
        ("bell", "sum_{x,x} E(x,0)", "each index once"),
        ("bell", "|E00 - 2|E01| + E10|", "abs"),
        ("bell", "p(+1,+1|0,0)", "write 0 for"),
        ("bell", "p(a=+1|0)", "write 0 for"),
        ("bell", "a=1; p(a=b|0,0)", "another name"),
        ("bell", "p_A(b=0|0)", "subscript"),
        ("bell", "p_AA(00|0)", "each party once"),
        ("bell", "p(a ⊕ b + 1 = 1|0,0)", "parentheses"),
        ("bell", "p_A(0|10) + <A11 B0>", "x=10"),
        ("bell-3", "E000 + 2E11", "one digit for each setting"),
        ("bell-3", "E000 + 2E01", "settings of A, B, C"),
        ("qutrits", "p(a⊕b=0|0,0)", "xor"),
        ("triangle", "p(a!=b!=c)", "each pair"),
    ],
)
def test_other_ambiguous_notation_is_rejected(network_name, text, message):
    with pytest.raises(nl.InputError, match=message):
        parse_formula(text, NETWORKS[network_name], {})


def sample_term(network, rng):
    """A probability or a correlator of random parties, in a random order and notation."""
    parties = rng.permutation(network.parties)[: rng.integers(1, len(network.parties) + 1)].tolist()
    settings = {party: str(rng.integers(count)) for party, count in network.settings.items()}
    listed_parties = settings
    if not network.parents and rng.random() < 0.5:
        listed_parties = [party for party in parties if party in settings]
    conditioning = rng.choice(["", ","]).join(settings[party] for party in listed_parties)
    conditioning = f"|{conditioning}" if conditioning else ""
    outputs = [str(rng.integers(network.outputs[party])) for party in parties]
    events = ",".join(
        f"{party.lower()}={output}" for party, output in zip(parties, outputs, strict=True)
    )
    spellings = [
        f"p_{''.join(parties)}({''.join(outputs)}{conditioning})",
        f"P({events}{conditioning})",
    ]
    if set(network.outputs.values()) == {2}:
        spellings.append(f"⟨{' '.join(parties)}{conditioning}⟩")
        if settings:
            spellings.append(f"E{''.join(settings.values())}")
    return rng.choice(spellings)


def sample_formula(network, rng, is_linear, depth=3):
    if depth == 0:
        return rng.choice(["", "2", "0.5", "1e-3 ", "1/3 ", "√2", "w "]) + sample_term(network, rng)
    templates = ["{} + {}", "{} − {}", "-[{}]/3 + {}", "2({}) - {}", "sum_{{k=1..2}} k ({}) + {}"]
    if not is_linear:
        templates += ["({})({})", "({})² - {}", "√|{}| + {}", "max({}, {})", "log(99 + {})/exp({})"]
    operands = (sample_formula(network, rng, is_linear, rng.integers(depth)) for _ in range(2))
    return rng.choice(templates).format(*operands)


@pytest.mark.parametrize("is_linear", [True, False])
@pytest.mark.parametrize("network_name", sorted(NETWORKS.keys() - {"spaced"}))
def test_a_printed_formula_parses_to_the_same_expression(network_name, is_linear):
    network = NETWORKS[network_name]
    rng = np.random.default_rng(0)
    for _ in range(15):
        text = f"S = {sample_formula(network, rng, is_linear)}; w S"
        expression = parse_formula(text, network, {"w": Fraction(-2, 3)})
        assert expression.degree == 1 or not is_linear
        assert_printed_formula_is_equivalent(expression, network)
        assert parse_formula(format_expression(expression), network, {}).is_equivalent(expression)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_a_named_expression_is_printed_as_a_formula(name):
    expression, _ = read_expression(name, None, {})
    assert_printed_formula_is_equivalent(expression, expression.network)


def test_the_command_prints_the_formula_as_parsed(cli):
    arguments = ("maximize", "2E00+E01+<B A|0,1>-E11", "--network", "bell")
    result = cli.run_json(*arguments)
    assert result["value"] == result["upper_bound"] == 3
    assert result["parsed_formula"] == "2*<A0 B0> + <A0 B1> + <B0 A1> - <A1 B1>"
    assert result["parsed_formula"] in cli.run(*arguments).stdout
