"""Estimating a whole dataset's mean MACs, from its image sizes and the images that were run."""

import math

from d2flops.passes.cost.cost_pass import CostPass
from d2flops.passes.pipeline import run_optional_pass
from d2flops.planning.plan import Plan
from d2flops.results.cost_data import Estimate, ReportData


def estimate_of(measured: ReportData, plan: Plan) -> Estimate | None:
    """Count the dataset at capacity, and estimate from that. None if the two modes disagree."""
    plan = plan.in_mode("capacity")
    same_images = run_optional_pass(CostPass(plan, "Estimating", checks_the_bound=False))
    if same_images is None:
        return None
    difference = abs(same_images.total.fixed_macs - measured.total.fixed_macs)
    if difference >= 1 and not measured.skipped_images:
        return None
    plan = plan.with_settings(num_inputs=None)
    # Without value-dependent work the estimate is called exact, and only trials can show that.
    may_be_exact = not measured.total["value_dependent_macs"].max
    every_size = run_optional_pass(CostPass(plan, "Estimating", checks_the_bound=may_be_exact))
    return None if every_size is None else _estimate(measured, every_size)


def _estimate(sample: ReportData, every_size: ReportData) -> Estimate:
    """The fixed MACs over every image, plus the value-dependent MACs as they were sampled.

    The interval is Student's, narrowed by the share of the dataset that the sample covers.
    """
    from scipy.special import stdtrit

    total, n, population = every_size.total, sample.num_samples, every_size.num_samples
    fixed = total.fixed_macs
    sampled = sample.total["value_dependent_macs"]
    mean = fixed + sampled.mean
    at_capacity = total["value_dependent_macs"]
    is_bounded = not every_size.unknown_branches
    if is_bounded and not at_capacity.max and not sampled.max:
        return Estimate(population, mean, fixed, mean, mean)
    # Samples that all cost the same say nothing of the spread, unless they are all at the cap.
    is_at_the_cap = is_bounded and sampled.max == at_capacity.max
    if n < 2 or (sampled.min == sampled.max and not is_at_the_cap):
        return Estimate(population, mean, fixed, None, None)
    error = sampled.std / math.sqrt(n - 1) * math.sqrt(1 - n / population)
    margin = float(stdtrit(n - 1, 0.975)) * error
    return Estimate(population, mean, fixed, max(mean - margin, fixed), mean + margin)
