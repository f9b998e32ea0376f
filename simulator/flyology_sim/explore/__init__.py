"""Search random faulty deployments for broken invariants."""

from flyology_sim.explore.search import Exploration, Finding, examine, explore

__all__ = ["Exploration", "Finding", "examine", "explore"]
