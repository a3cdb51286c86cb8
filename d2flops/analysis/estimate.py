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
    if not total["value_dependent_macs"].max and not sampled.max:
        return Estimate(population, mean, fixed, mean, mean)
    if n < 2:
        return Estimate(population, mean, fixed, None, None)
    error = sampled.std / math.sqrt(n - 1) * math.sqrt(1 - n / population)
    margin = float(stdtrit(n - 1, 0.975)) * error
    return Estimate(population, mean, fixed, max(mean - margin, fixed), mean + margin)
