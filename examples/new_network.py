"""Define a network with its own states and measurements, and find its noise threshold.

Ann, Ben and a hub share a GHZ state, and the hub shares a Bell pair with Zoe. The hub's Bell
measurement hands its part of the GHZ state to Zoe, and the three then play Mermin's game.
"""

import argparse
from pathlib import Path

import numpy as np

import tfnetlocal as nl

NETWORK = nl.Network(
    sources={"trio": ["Ann", "Ben", "Hub"], "pair": ["Hub", "Zoe"]},
    outputs={"Ann": 2, "Ben": 2, "Hub": 4, "Zoe": 2},
    settings={"Ann": 2, "Ben": 2, "Zoe": 2},
)
X, Y = np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]])
BELL_STATES = np.array([[1, 0, 0, 1], [1, 0, 0, -1], [0, 1, 1, 0], [0, 1, -1, 0]]) / np.sqrt(2)
GHZ = np.array([1, 0, 0, 0, 0, 0, 0, 1]) / np.sqrt(2)


def build_relayed_ghz(visibility: float) -> nl.Behavior:
    """Both sources have this visibility."""
    x_or_y, bell = nl.observable([X, Y]), nl.basis(kets=BELL_STATES)
    return nl.born(
        NETWORK,
        states={"trio": GHZ, "pair": BELL_STATES[0]},
        measurements={"Ann": x_or_y, "Ben": x_or_y, "Hub": bell, "Zoe": x_or_y},
        visibility=visibility,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/new-network"))
    parser.add_argument("--quick", action="store_true", help="the smallest size, to try it out")
    options = parser.parse_args()
    directory = options.out / ("quick" if options.quick else "sweep")
    curve = nl.sweep(
        build_relayed_ghz,
        visibility=np.linspace(0.3, 1, 2 if options.quick else 8),
        effort="quick" if options.quick else "normal",
        tolerance=1 if options.quick else 0.005,
        out=directory,
    )
    print(curve)
    curve.plot().savefig(directory / "curve.png")
    print(directory / "curve.png")


if __name__ == "__main__":
    main()
