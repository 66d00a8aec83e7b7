"""No table is refuted for kinds of sources that give it, by the solver or by any certificate."""

import copy
import functools
import itertools
import math
from fractions import Fraction
from graphlib import TopologicalSorter

import numpy as np
import pytest

from tfnetlocal import Behavior, Network, builtin_network, catalog, verify
from tfnetlocal.certificates.claims import build_claim, build_network_certificate
from tfnetlocal.certificates.inflation.refutation import InflationTarget
from tfnetlocal.certificates.moments.evidence import TableRelaxation, prove_linear_bound
from tfnetlocal.certificates.moments.schedule import schedule_relaxations
from tfnetlocal.certificates.verifier import (
    MomentInequality,
    VerificationError,
    compute_factor_weights,
    operators,
)
from tfnetlocal.certificates.verifier.fields import MomentFields, parse_fields
from tfnetlocal.certificates.verifier.moments import _QuantumInflation
from tfnetlocal.core.context import Deadline, RunContext
from tfnetlocal.core.linear_program import SolverError

PAIR = {"pair": ["A", "B"]}
CHAIN = {"left": ["A", "B"], "right": ["C", "B"]}
BELL = Network(PAIR, 2, settings=2)
INSTRUMENTAL = Network(PAIR, 2, settings={"A": 3}, parents={"B": ["A"]})
BILOCAL = Network(CHAIN, 2, settings={"A": 2, "C": 2})
TRIANGLE = builtin_network("triangle").resized(2)
# C has no source.
RELAY = Network(PAIR, dict.fromkeys("ABC", 2), settings={"A": 2, "C": 2}, parents={"C": ["B"]})
Q, C, NS = "quantum", "classical", "no-signalling"


def name_sources(network, values):
    return dict(zip(network.sources, values, strict=True))


def draw_complex_array(rng, shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


class ExplicitModel:
    """Random pure states and projectors. A classical source's particles only control the others.

    Attributes:
        states: For each source, a tensor with an axis for each particle.
        effects: For each party, [*parents, setting, output, *rows, *columns].
    """

    def __init__(self, network, kinds, dimension, rng, *, is_maximally_entangled=False):
        self.network = network
        self.states = {}
        for source, parties in network.sources.items():
            state = draw_complex_array(rng, (dimension,) * len(parties))
            if kinds[source] == C or is_maximally_entangled:
                is_diagonal = np.ptp(np.indices(state.shape), axis=0) == 0
                state = is_diagonal * (1 if is_maximally_entangled else state)
            self.states[source] = state / np.linalg.norm(state)
        self.effects = {}
        for party in network.parties:
            sources = network.sources_of(party)
            *input_shape, output_count = network.get_classical_axes(party).values()
            symbols = np.array(list(np.ndindex((dimension,) * len(sources))))
            symbols = symbols[:, [kinds[source] == C for source in sources]]
            is_same_block = (symbols[:, None] == symbols).all(-1)
            matrix = draw_complex_array(rng, (*input_shape, *is_same_block.shape)) * is_same_block
            bases = np.linalg.eigh(matrix + matrix.conj().mT)[1]
            labels = np.arange(len(symbols)) + rng.integers(output_count, size=(*input_shape, 1))
            indicators = np.eye(output_count)[labels % output_count]
            effects = np.einsum("...ik,...ka,...jk->...aij", bases, indicators, bases.conj())
            self.effects[party] = effects.reshape(
                *input_shape, output_count, *(dimension,) * (2 * len(sources))
            )

    def build_state(self, copies):
        """The state of every copy, and the (source, copy, party) of each axis."""
        pairs = [(source, index) for source, count in copies.items() for index in range(count)]
        state = functools.reduce(np.multiply.outer, [self.states[source] for source, _ in pairs])
        return state, [(*pair, party) for pair in pairs for party in self.network.sources[pair[0]]]

    def apply_function(self, state, particles, variable, values):
        """Apply the function of `variable`'s output that has these `values`."""
        party, copy_indices, context = variable
        sources = zip(self.network.sources_of(party), copy_indices, strict=True)
        axes = [particles.index((*pair, party)) for pair in sources]
        operator = np.tensordot(values, self.effects[party][context], 1)
        image = np.tensordot(operator, state, (list(range(len(axes), 2 * len(axes))), axes))
        return np.moveaxis(image, range(len(axes)), axes)

    def compute_table(self):
        network = self.network
        state, particles = self.build_state(dict.fromkeys(network.sources, 1))
        table = np.zeros(network.shape)
        for entry in np.ndindex(network.shape):
            image = state
            for party in network.parties:
                *context, output = (entry[axis] for axis in network.get_table_axes(party))
                variable = (party, (0,) * len(network.sources_of(party)), tuple(context))
                indicator = np.eye(network.outputs[party])[output]
                image = self.apply_function(image, particles, variable, indicator)
            table[entry] = np.vdot(state, image).real
        assert np.allclose(table.sum(network.output_axes), 1)
        return table


def generate_quantum_tables(network, kinds):
    """Dimension 1 is deterministic. The last table has noisy, so not projective, measurements."""
    rng = np.random.default_rng(0)
    for dimension, is_maximal in ((1, False), (2, False), (2, True), (3, False)):
        model = ExplicitModel(network, kinds, dimension, rng, is_maximally_entangled=is_maximal)
        yield model.compute_table()
    for party, effects in model.effects.items():
        output_axis = len(network.get_classical_axes(party)) - 1
        model.effects[party] = 0.9 * effects + 0.1 * np.roll(effects, 1, output_axis)
    yield model.compute_table()


def compute_wiring_table(network, kinds, rng):
    """Each party queries its PR boxes in a random order, with inputs from all that it has seen.

    A classical source is a box whose two outputs are equal.
    """
    orders = {party: rng.permutation(network.sources_of(party)) for party in network.parties}

    @functools.cache
    def draw_response(party, history, count):
        return int(rng.integers(count))

    particles = [(s, party) for s, parties in network.sources.items() for party in parties]
    parents = {party: network.parents.get(party, ()) for party in network.parties}
    table = np.zeros(network.shape)
    for settings in np.ndindex(*network.settings.values()):
        setting_of = dict(zip(network.settings, settings, strict=True))
        for bits in np.ndindex((2,) * len(particles)):
            bit_of = dict(zip(particles, bits, strict=True))
            inputs = {}
            outputs = {}
            for party in TopologicalSorter(parents).static_order():
                history = (setting_of.get(party), *map(outputs.get, parents[party]))
                for source in orders[party]:
                    inputs[source, party] = draw_response(party, history, 2)
                    history += (bit_of[source, party],)
                # The last bit always matters, so that the correlations are strong.
                output = draw_response(party, (*history[:-1], "output"), network.outputs[party])
                outputs[party] = (output + history[-1]) % network.outputs[party]
            is_possible = all(
                bit_of[s, first] ^ bit_of[s, second]
                == (kinds[s] == NS) * inputs[s, first] * inputs[s, second]
                for s, (first, second) in network.sources.items()
            )
            entry = (*map(outputs.get, network.parties), *settings)
            table[entry] += is_possible / 2 ** len(network.sources)
    assert np.allclose(table.sum(network.output_axes), 1)
    return table


def assert_not_refuted(network, kinds, copies, tables):
    """The solver may fail on the boundary, but must find most of the `tables` feasible."""
    plan = schedule_relaxations(network, kinds, [], "normal", name_sources(network, copies))[0]
    relaxation = TableRelaxation(plan, Deadline())
    failure_count = 0
    for table in tables:
        try:
            assert relaxation.refute_table(table, Deadline()) is None
        except SolverError:
            failure_count += 1
    assert failure_count < len(tables) / 2


@pytest.mark.parametrize(
    ("network", "kinds", "copies"),
    [
        (BELL, [Q], [1]),
        (BELL.resized({"A": 3, "B": 4}), [Q], [1]),
        (INSTRUMENTAL, [Q], [1]),
        (INSTRUMENTAL.resized({"A": 3}, {"A": 2}), [Q], [1]),
        (RELAY, [Q], [1]),
        (BILOCAL, [Q, Q], [2, 2]),
        (BILOCAL.resized({"B": 4}), [C, Q], [1, 2]),
        (Network(CHAIN, 2, parents={"A": ["B"], "C": ["B"]}), [Q, C], [2, 2]),
        (TRIANGLE, [Q, Q, Q], [2, 2, 2]),
        (TRIANGLE.resized({"A": 3, "B": 4}), [C, Q, Q], [2, 1, 1]),
        (TRIANGLE.resized(2, {"A": 2}), [Q, C, C], [1, 2, 2]),
    ],
    ids=str,
)
def test_quantum_models_are_not_refuted(network, kinds, copies):
    kinds = name_sources(network, kinds)
    assert_not_refuted(network, kinds, copies, list(generate_quantum_tables(network, kinds)))


@pytest.mark.parametrize(
    ("network", "kinds", "copies"),
    [
        (BELL.resized(2, 3), [NS], [1]),
        (INSTRUMENTAL, [NS], [1]),
        (BILOCAL, [NS, NS], [2, 2]),
        (BILOCAL.resized({"B": 3}), [C, NS], [1, 2]),
        (Network(CHAIN, 2, settings={"A": 2}, parents={"C": ["B"]}), [NS, C], [2, 1]),
        (TRIANGLE, [NS, NS, NS], [2, 2, 2]),
        (TRIANGLE, [C, NS, NS], [1, 2, 2]),
    ],
    ids=str,
)
def test_wirings_of_pr_boxes_are_not_refuted(network, kinds, copies):
    kinds = name_sources(network, kinds)
    rng = np.random.default_rng(0)
    tables = [compute_wiring_table(network, kinds, rng) for _ in range(6)]
    assert_not_refuted(network, kinds, copies, tables)


@pytest.mark.parametrize(
    ("network", "kinds"),
    [
        (BELL.resized({"A": 3}), [Q]),
        (INSTRUMENTAL, [Q]),
        (INSTRUMENTAL.resized({"B": 4}), [NS]),
        (Network(CHAIN, 2, settings={"A": 2}), [C, Q]),
    ],
    ids=str,
)
def test_bounds_are_at_least_the_values_of_models(network, kinds):
    kinds = name_sources(network, kinds)
    tables = np.array(list(generate_quantum_tables(network, kinds)))
    # One model is then near the maximum.
    integers = np.rint(20 * (tables[2] - tables[2].mean())).astype(int)
    coefficients = integers.astype(object) * Fraction(1, 3)
    # An infinite attained value stops at the first level.
    bound = prove_linear_bound(network, kinds, coefficients, RunContext(effort="quick"), math.inf)
    assert verify(bound.certificate).bound == bound.value
    assert max((integers * table).sum() / 3 for table in tables) <= bound.value + 1e-12
    assert not verify(bound.certificate | {"bound": str(bound.value - Fraction(1, 10**6))})


def build_symmetry(network, *, is_mirrored=False, **outputs):
    """Exchange the ends of `CHAIN`, or permute the `outputs` of some parties."""
    step = -1 if is_mirrored else 1
    setting_counts = {party: network.settings.get(party, 1) for party in network.parties}
    return {
        "sources": name_sources(network, list(network.sources)[::step]),
        "parties": dict(zip(network.parties, network.parties[::step], strict=True)),
        "settings": {party: list(range(count)) for party, count in setting_counts.items()},
        "outputs": {
            party: [outputs.get(party, list(range(network.outputs[party])))] * count
            for party, count in setting_counts.items()
        },
    }


def list_model_images(model, permutation, has_mirror):
    """The images under an involution of B's outputs and, optionally, the mirror of `CHAIN`."""
    permuted = copy.deepcopy(model)
    permuted.effects["B"] = model.effects["B"][permutation]
    images = [model, permuted]
    for original in images[: 2 * has_mirror]:
        image = copy.copy(original)
        effects = original.effects
        image.states = {"left": original.states["right"], "right": original.states["left"]}
        central_effects = effects["B"].transpose(0, 2, 1, 4, 3)
        image.effects = {"A": effects["C"], "B": central_effects, "C": effects["A"]}
        images.append(image)
    return images


@pytest.mark.parametrize(
    ("kinds", "permutation"),
    [([Q, Q], [1, 0]), ([Q, Q], [1, 0, 2]), ([Q, Q], [3, 1, 2, 0]), ([C, Q], [1, 0, 3, 2])],
)
def test_the_verifiers_algebra_agrees_with_explicit_matrices(kinds, permutation):
    network = BILOCAL.resized({"B": len(permutation)})
    has_mirror = kinds[0] == kinds[1]
    kinds = name_sources(network, kinds)
    copies = dict.fromkeys(CHAIN, 2)
    symmetries = [build_symmetry(network, B=permutation), build_symmetry(network, is_mirrored=True)]
    data = {"source_kinds": kinds, "copies": copies, "symmetries": symmetries[: 1 + has_mirror]}
    data |= {"rows": [[]], "vectors": [], "events": []}
    inflation = _QuantumInflation(network, parse_fields(data, MomentFields))
    system = inflation.system
    rng = np.random.default_rng(0)
    models = list_model_images(ExplicitModel(network, kinds, 2, rng), permutation, has_mirror)
    states = {model: model.build_state(copies) for model in models}

    @functools.cache
    def apply_letters(model, letters):
        state, particles = states[model]
        if not letters:
            return state
        (variable, k), size = letters[0], system.sizes[letters[0][0]]
        values = np.eye(3)[k - 1] if size == 3 else (-1.0) ** np.bitwise_count(np.arange(size) & k)
        image = apply_letters(model, letters[1:])
        return model.apply_function(image, particles, inflation.variables[variable], values)

    def compute_mean(letters, models=models):
        return np.mean([np.vdot(states[m][0], apply_letters(m, letters)).real for m in models])

    letters = [(v, k) for v, size in enumerate(system.sizes) for k in range(1, size)]
    table = models[0].compute_table()
    monomials = []
    factor_count = 0
    for length in rng.integers(1, 7, 150):
        product = tuple(letters[index] for index in rng.integers(len(letters), size=length))
        monomial = system.multiply_letters(product)
        expected = 0 if monomial is None else apply_letters(models[0], monomial)
        assert np.allclose(apply_letters(models[0], product), expected)
        for index, (first, second) in enumerate(itertools.pairwise(product)):
            if second[0] in system._commuting[first[0]]:
                swapped = (*product[:index], second, first, *product[index + 2 :])
                assert system.multiply_letters(swapped) == monomial
        if monomial is None:
            continue
        monomials += [monomial, system.multiply_letters(monomial[::-1])]
        factors, remainder = inflation.split_monomial(monomial)
        factorized_mean = compute_mean(remainder, models[:1])
        for weights, denominator in (compute_factor_weights(network, f) for f in factors):
            factorized_mean *= (weights * table).sum() / denominator
        assert factorized_mean == pytest.approx(compute_mean(monomial, models[:1]), abs=1e-12)
        factor_count += len(factors)
    assert factor_count > 50

    orbit_means = {}
    for monomial, key, sign in zip(monomials, *system.find_orbit_keys(monomials), strict=True):
        mean = compute_mean(monomial)
        assert mean == pytest.approx(sign * orbit_means.setdefault(key, sign * mean), abs=1e-12)
    assert len(orbit_means) < len(set(monomials))

    # Every product of a letter of B with at most one other letter: the symmetries permute these.
    central_letters = [x for x in letters if inflation.variables[x[0]].party == "B"]
    outer_letters = [x for x in letters if x not in central_letters]
    products = itertools.product(central_letters, outer_letters)
    rows = [(), *((x,) for x in letters), *map(system.multiply_letters, products)]
    vectors = rng.integers(-9, 10, (2, len(rows)))
    fields = parse_fields(data | {"rows": rows, "vectors": vectors.tolist()}, MomentFields)
    polynomial = system.average_polynomials(system.expand_positive_operator(fields))
    images = np.array([[apply_letters(model, row).ravel() for row in rows] for model in models])
    expected = np.square(np.abs(vectors @ images)).sum() / len(models)
    assert sum(c * compute_mean(m) for m, c in polynomial.items()) == pytest.approx(expected)


def build_pr_box(visibility):
    a, b, x, y = np.indices(BELL.shape)
    signs = np.where((a + b + x * y) % 2, -1, 1).astype(object)
    return Behavior((1 + Fraction(visibility) * signs) / 4, BELL)


def build_bilocal_box(visibility):
    network = BILOCAL.resized(2, 2)
    a, b, c, x, y, z = np.indices(network.shape)
    signs = np.where((a + b + c + x * y + y * z) % 2, -1, 1).astype(object)
    return Behavior((1 + Fraction(visibility) * signs) / 8, network)


def build_box_with_coin(visibility):
    """A PR box between A and B, and a coin at C."""
    table = np.stack([build_pr_box(visibility).exact / 2] * 2, 2)
    return Behavior(table, Network(CHAIN, 2, settings={"A": 2, "B": 2}))


def find_certificate(target, kinds, copies):
    """The first refutation over the plans of `quick` effort, or None."""
    network = target.network
    claim = build_claim(target)
    symmetric_target = InflationTarget(claim)
    kinds = name_sources(network, kinds)
    for plan in schedule_relaxations(network, kinds, symmetric_target.relabelings, "quick", copies):
        relaxation = TableRelaxation(plan, Deadline())
        if evidence := relaxation.refute_table(symmetric_target.table, Deadline()):
            return build_network_certificate(claim, "moments", evidence)
    return None


# A family, its kinds and copies, and visibilities just below and above the threshold.
THRESHOLDS = {
    "PR box": (build_pr_box, (Q,), 1, "0.707106", "0.707107"),
    "bilocal": (build_bilocal_box, (Q, Q), 2, "0.4999", "0.5001"),
    "hybrid": (build_box_with_coin, (C, Q), 1, "0.4999", "0.5001"),
    "ghz": (catalog.ghz, (NS, NS, NS), 2, "0.41421", "0.41422"),
    "w": (catalog.w, (NS, NS, NS), 2, "0.79678", "0.79680"),
}


@functools.cache
def get_threshold_certificate(name):
    build_target, kinds, copies, _, visibility = THRESHOLDS[name]
    certificate = find_certificate(build_target(Fraction(visibility)), kinds, copies)
    assert verify(certificate).verdict == "incompatible"
    return certificate


@pytest.mark.parametrize("name", THRESHOLDS)
def test_thresholds_hold_from_both_sides(name):
    build_target, kinds, copies, visibility, _ = THRESHOLDS[name]
    certificate = get_threshold_certificate(name)
    feasible_target = build_target(Fraction(visibility))
    assert find_certificate(feasible_target, kinds, copies) is None
    assert not verify(certificate | {"target": build_claim(feasible_target).to_json()})
    # This radius includes the feasible table.
    assert not verify(certificate | {"target": certificate["target"] | {"radius": "1/10000"}})


def change_weights(events, change):
    return [event | {"weights": list(map(change, event["weights"]))} for event in events]


@pytest.mark.parametrize(
    ("name", "key", "change"),
    [
        ("PR box", "vectors", lambda vectors: [[2**40, *vectors[0][1:]], *vectors[1:]]),
        ("PR box", "vectors", lambda vectors: [[2**53] * len(vectors[0])] * 4),
        ("PR box", "vectors", lambda vectors: []),
        ("PR box", "rows", lambda rows: rows[::-1]),
        ("PR box", "rows", lambda rows: [rows[1], *rows[1:]]),
        ("PR box", "rows", lambda rows: [[[0, 1], [0, 1]], *rows[1:]]),
        ("PR box", "rows", lambda rows: [[[-1, 1]], *rows[1:]]),
        ("PR box", "symmetries", lambda items: [*items, build_symmetry(BELL, A=[1, 0])]),
        ("PR box", "symmetries", lambda items: []),
        ("PR box", "source_kinds", lambda kinds: {"pair": NS}),
        ("PR box", "source_kinds", lambda kinds: {}),
        ("PR box", "copies", lambda copies: {"pair": 2}),
        ("PR box", "verdict", lambda verdict: "nonlocal"),
        ("hybrid", "source_kinds", lambda kinds: {"left": Q, "right": Q}),
        ("hybrid", "source_kinds", lambda kinds: {"left": Q, "right": C}),
        ("hybrid", "source_kinds", lambda kinds: {"left": NS, "right": C}),
        ("bilocal", "source_kinds", lambda kinds: {"left": NS, "right": NS}),
        ("ghz", "events", lambda events: change_weights(events, lambda weight: "1")),
        ("ghz", "events", lambda events: change_weights(events, lambda weight: "-1")),
        ("ghz", "events", lambda events: [*events, {"variables": [0, 1], "weights": ["0"] * 4}]),
        ("ghz", "copies", lambda copies: dict.fromkeys(copies, 1)),
        ("ghz", "copies", lambda copies: copies | {"alpha": 3}),
        ("w", "symmetries", lambda items: [*items, build_symmetry(TRIANGLE, A=[1, 0])]),
        ("w", "symmetries", lambda items: [*items, build_symmetry(TRIANGLE, A=[0, 0])]),
    ],
)
def test_a_changed_certificate_is_rejected(name, key, change):
    certificate = get_threshold_certificate(name)
    assert not verify(certificate | {key: change(certificate[key])})


def test_a_symmetry_that_the_table_lacks_refutes_nothing():
    """In the mean over the symmetry ⟨A⟩ is 0, but the table's ⟨A⟩ is 1."""
    table = np.zeros((2, 2), object)
    table[0, 0] = Fraction(1)
    network = Network(PAIR, 2)
    evidence = {
        "source_kinds": {"pair": Q},
        "copies": {"pair": 1},
        "symmetries": [build_symmetry(network, A=[1, 0])],
        "rows": [[]],
        "vectors": [],
        "events": [],
        "multipliers": [["1", "1"], ["-1", "-1"]],
    }
    claim = build_claim(Behavior(table, network))
    result = verify(build_network_certificate(claim, "moments", evidence))
    assert "does not contradict" in result.reason


def test_squares_beyond_int64_are_exact():
    evidence = build_evidence(BELL, vectors=[[2**32], [2**53]])
    assert MomentInequality(BELL, evidence).terms == [(2**64 + 2**106, (), 0)]


def build_evidence(network, **fields):
    kinds = dict.fromkeys(network.sources, Q)
    evidence = {"source_kinds": kinds, "copies": dict.fromkeys(kinds, 1), "symmetries": []}
    return evidence | {"rows": [[]], "vectors": [], "events": []} | fields


def test_large_expansions_are_rejected_before_they_are_allocated():
    parties = list("ABCDEFGHIJKLMNOP")
    parents = {child: [parent] for parent, child in itertools.pairwise(parties)}
    network = Network({"shared": parties}, 2, parents=parents)
    evidence = build_evidence(network, multipliers=np.full(network.shape, "1").tolist())
    with pytest.raises(VerificationError, match="too large"):
        MomentInequality(network, evidence)
    evidence = build_evidence(BELL, events=[{"variables": [0] * 10**6, "weights": []}])
    with pytest.raises(VerificationError, match="distinct"):
        MomentInequality(BELL, evidence)


def test_products_count_toward_one_limit(monkeypatch):
    certificate = get_threshold_certificate("PR box")
    monkeypatch.setattr(operators, "_MAX_STEPS", 1000)
    assert "too large" in verify(certificate).reason
