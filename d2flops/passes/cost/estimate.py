"""The mean cost of a whole dataset, from its sizes and a measured sample."""

import math

from d2flops.results.cost_data import Estimate, ReportData


def estimate_mean(sample: ReportData, every_size: ReportData) -> Estimate:
    """The fixed part over every image, plus the value-dependent part as sampled.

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
    if n < 2 or (
        sampled.min == sampled.max and not (is_bounded and sampled.max == at_capacity.max)
    ):
        return Estimate(population, mean, fixed, None, None)
    error = sampled.std / math.sqrt(n - 1) * math.sqrt(1 - n / population)
    margin = float(stdtrit(n - 1, 0.975)) * error
    return Estimate(population, mean, fixed, max(mean - margin, fixed), mean + margin)
