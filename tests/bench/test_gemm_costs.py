"""The constants of GEMM's cost model are what its script makes of the stored timings."""

import itertools

import pytest
from harness import BINARY

from bench import gemm_costs


@pytest.fixture(scope="module")
def samples():
    return gemm_costs.load(BINARY.with_name("gemm_tilings"))


def test_the_built_in_constants_are_the_fit(samples):
    seeded, _ = samples
    costs = gemm_costs.fit(seeded)
    assert gemm_costs.SOURCE.read_text() == gemm_costs.source_text(costs)
    assert seeded.estimate() == seeded.estimate(costs)


def test_the_fit_sees_the_seeded_problems_and_none_of_the_benchmarks(samples):
    seeded, benchmark = samples
    assert set(seeded.times) == set(itertools.islice(gemm_costs.seeded_problems(), gemm_costs.NUM_SEEDED))
    assert len(benchmark.times) == 160
    assert not set(seeded.times) & set(benchmark.times)


def test_the_chosen_tilings_are_near_the_fastest(samples):
    for sample in samples:
        assert sample.slowdowns().mean() < 1.025


def test_without_the_lengths_no_benchmark_case_is_far_from_its_fastest_tiling(samples):
    slowdowns = samples[1].unhinted_slowdowns()
    assert len(slowdowns) == 160 and slowdowns.mean() < 1.015 and slowdowns.max() < 1.12


def test_estimates_follow_the_devices_bandwidth(samples):
    _, benchmark = samples
    units, bandwidth = benchmark.device
    slower = gemm_costs.Sample(benchmark.program, [units, str(float(bandwidth) / 2)], benchmark.times)
    problem = "bf16 even 16 32 8192 8192"
    ratio = min(slower.estimate()[problem].values()) / min(benchmark.estimate()[problem].values())
    assert ratio == pytest.approx(2, rel=0.1)
