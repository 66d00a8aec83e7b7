"""The entry point of the search, for every objective and every method."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tfnetlocal.core.choices import EFFORTS, Effort
from tfnetlocal.core.errors import require_choice
from tfnetlocal.core.threads import open_thread_pool
from tfnetlocal.networks.network import Network
from tfnetlocal.search.local.tables import Tables
from tfnetlocal.search.method import AnyMethod, SearchProblem, SearchRole
from tfnetlocal.search.objective import Objective
from tfnetlocal.search.tracker import AnyCandidate, SearchCandidate, SearchModel, SearchTracker


def search_best_model(
    network: Network,
    objective: Objective,
    method: AnyMethod | None = None,
    *,
    effort: Effort = "normal",
    role: SearchRole = "alone",
    initial_models: Sequence[SearchModel] = (),
    rng: np.random.Generator,
    tracker: SearchTracker | None = None,
) -> AnyCandidate:
    """The model with the smallest value of `objective` that `method` finds.

    Args:
        method: `Tables()` by default.
        initial_models: Models to start from. Those that `method` cannot continue are ignored.
        tracker: Holds the goal and the deadline, and retains the best model after Ctrl-C.
    """
    require_choice("effort", effort, EFFORTS)
    method = method or Tables()
    tracker = tracker or SearchTracker()
    usable_models = [model for model in initial_models if method.can_continue(model)]
    problem = SearchProblem(network, objective, effort, role, usable_models, rng, tracker)
    if role == "alone":
        with open_thread_pool(on_error=tracker.cancel) as pool:
            method.run(replace(problem, map=pool.map))
    else:
        method.run(problem)
    return SearchCandidate.from_model(
        method.canonicalize_model(tracker.final_candidate.model), objective
    )
