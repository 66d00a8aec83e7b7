import pytest

from tfnetlocal.certificates.claims import build_claim, build_network_certificate
from tfnetlocal.certificates.inflation.refutation import StepLimitReached
from tfnetlocal.certificates.inflation.schedule import schedule_inflations
from tfnetlocal.core.context import Deadline


@pytest.fixture(scope="session")
def find_refutation():
    """A function that returns one inflation's certificate, unverified; None if it finds none."""

    def run_inflation(target, copy_counts, witness=False, cache=None):
        claim = build_claim(target)
        (step,) = schedule_inflations(
            claim, "quick", dict(zip(target.network.sources, copy_counts, strict=True))
        )
        try:
            refutation = step.refute_claim(
                Deadline(), {} if cache is None else cache, find_witness=witness
            )
        except StepLimitReached:
            return None
        return refutation and build_network_certificate(claim, *refutation)

    return run_inflation
