"""A quantum distribution with binary outputs and no settings, proved nonlocal.

The W distribution at visibility 0.6245 comes from one pair of entangled qutrits and two classical
sources. An inflation then proves that three classical sources cannot give it.
"""

import argparse
from pathlib import Path

import tfnetlocal as nl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/quantum-w"))
    parser.add_argument(
        "--quick", action="store_true", help="a second for each step, which may settle neither"
    )
    options = parser.parse_args()
    target, limit = nl.catalog.w(visibility=0.6245), 1 if options.quick else None

    outcome = nl.realize(target, dimensions={"alpha": 3}, time_limit=limit)
    print(outcome)
    directory = outcome.save(options.out / ("quick" if options.quick else "model"))
    outcome.figures()["spectra"].savefig(directory / "spectra.png")

    # The proof is about the states and measurements themselves, within float64's rounding.
    produced = nl.born(target.network, states=outcome.states, measurements=outcome.measurements)
    print(f"\nThe Born rule gives the target to within {produced.distance(target):.1g}.\n")
    proof = nl.prove(produced, effort="quick" if options.quick else "deep", time_limit=limit)
    print(proof)
    if proof.verdict == "nonlocal":
        print(proof.save(directory / "nonlocal.json"))


if __name__ == "__main__":
    main()
