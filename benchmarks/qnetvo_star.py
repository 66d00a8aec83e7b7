"""Time for qNetVO to reach √2 on the star with N sources: `python qnetvo_star.py N ANSATZ SEED`.

`benchmarks.quantum` runs this in qNetVO's own environment. With `general`, states and each qubit's
measurement are free. With `informed`, the states are Bell pairs and the measurements lie in the
XZ plane, as in the known optimum. Either way the hub measures its qubits one by one.
"""

import sys
import time

import numpy as np
import pennylane as qml  # type: ignore[import-not-found]
import qnetvo  # type: ignore[import-not-found]

GAP, MAX_STEPS, STEP_SIZE = 1e-4, 300, 1.4

sources, ansatz, seed = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
np.random.seed(seed)  # noqa: NPY002 (qNetVO draws from the global generator)
start_time = time.process_time()
if ansatz == "general":
    state, measure, per_state, per_qubit = qml.ArbitraryStatePreparation, qnetvo.local_Rot, 6, 3
else:
    state, measure, per_state, per_qubit = qnetvo.ghz_state, qnetvo.local_RY, 0, 1
pairs = [qnetvo.PrepareNode(1, [i, sources + i], state, per_state) for i in range(sources)]
parties = [qnetvo.MeasureNode(2, 2, [i], measure, per_qubit) for i in range(sources)]
hub = qnetvo.MeasureNode(2, 2, list(range(sources, 2 * sources)), measure, per_qubit * sources)
network = qnetvo.NetworkAnsatz(pairs, [*parties, hub])
cost = qnetvo.nlocal_star_22_cost_fn(network)
optimizer, settings = qml.GradientDescentOptimizer(STEP_SIZE), network.rand_network_settings()
for _ in range(MAX_STEPS):
    settings, value = optimizer.step_and_cost(cost, *settings)
    if -value > 2**0.5 - GAP:
        break
print(-value, time.process_time() - start_time)
