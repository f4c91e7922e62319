import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import benchmark_lib as bl
from benchmark_lib.base.notes import Note
from benchmark_lib.data.judgements import Agreement, Speedup
from benchmark_lib.data.metrics import SpeedRecord

PATH = Path(__file__).parents[1] / "fixtures/result.v1.json"


@pytest.fixture
def baseline():
    speed = SpeedRecord(p50_ms=10.0, p50_high_ms=10.1, p99_ms=12.0, samples_per_s=100.0)
    saved = bl.load(PATH)
    return replace(saved, speed=saved.speed | {"cpu": speed})


def with_speed(result, **changes):
    return replace(result, speed=result.speed | {"cpu": replace(result.speed["cpu"], **changes)})


def outcome(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            bl.check(*arguments, **options)
        except AssertionError as error:
            return "inconclusive" if isinstance(error, bl.InconclusiveError) else "breach"
    return "pass"


def breaches(*arguments, **options):
    """The line for each finding of a check that is sure to fail."""
    with pytest.raises(AssertionError) as raised:
        bl.check(*arguments, **options)
    assert not isinstance(raised.value, bl.InconclusiveError)
    return [line for line in str(raised.value).splitlines() if line.startswith("- ")]


def test_a_baseline_from_other_hardware_or_inputs_is_no_evidence(baseline):
    moved = replace(baseline, environment=baseline.environment | {"cpu": "Z80"})
    assert outcome(moved, baseline=baseline) == "inconclusive"
    assert outcome(replace(moved, speed={}), baseline=baseline) == "pass"
    larger = replace(baseline, setup=baseline.setup | {"inputs": "?"}, compute=replace(baseline.compute, macs=10**9))
    assert outcome(larger, baseline=baseline) == "inconclusive"
    assert (
        outcome(replace(baseline, setup=baseline.setup | {"inputs": "float32[1]"}), baseline=baseline) == "inconclusive"
    )


def test_a_bound_can_break_a_limit_and_never_keep_one(baseline):
    bounded = replace(baseline, size=replace(baseline.size, lower_bounds=("num_params",)))
    assert [outcome(bounded, {"size_num_params": most}) for most in (339, 10**9)] == ["breach", "inconclusive"]
    assert outcome(bounded, {"size_weight_bytes": 10**9}) == "pass"
    assert "≥ 340" in repr(bounded) and bounded.as_dict()["size_lower_bounds"] == "num_params"


def test_the_best_point_needs_the_same_evidence_as_a_check(baseline):
    brief, long = with_speed(baseline, calls=20, samples_per_s=999.0), with_speed(baseline, calls=300)
    assert bl.Sweep(results=[brief, long]).best(limits={"speed_cpu_p99_ms": 20}) is long
    with pytest.raises(ValueError, match="steps=299"):
        bl.Sweep(results=[brief]).best(limits={"speed_cpu_p99_ms": 20})


def test_every_breach_is_listed(baseline):
    bl.check(baseline, {"speed_cpu_p99_ms": 12, "speed_cpu_samples_per_s": 100, "size_num_params": 340})
    limits = {"speed_cpu_p99_ms": 11, "speed_cpu_samples_per_s": 101, "compute_macs": 10**6, "speed_cuda_p50_ms": 10**6}
    with pytest.raises(AssertionError) as raised:
        bl.check(baseline, limits)
    assert str(raised.value).splitlines() == [
        f"{baseline.name} has 3 breach(es):",
        "- speed_cpu_p99_ms is 12, over the limit of 11.",
        "- speed_cpu_samples_per_s is 100, under the floor of 101.",
        f"- speed_cuda_p50_ms has no exact figure (unsupported). {baseline.speed['cuda'].reason}",
    ]


def test_a_lower_bound_never_passes(baseline):
    bounded = replace(baseline, compute=replace(baseline.compute, uncounted=("my::op",)))
    for arguments in ({"limits": {"compute_macs": 10**9}}, {"baseline": baseline}):
        with pytest.raises(bl.InconclusiveError, match="compute_macs"):
            bl.check(bounded, **arguments)


def test_counts_are_exact_and_timings_allow_for_noise(baseline):
    bl.check(bl.load(PATH), baseline=PATH)
    bl.check(with_speed(baseline, p50_ms=11.5, p50_high_ms=11.6, p99_ms=30.0), baseline=baseline)
    bl.check(replace(baseline, size=replace(baseline.size, weight_bytes=1)), baseline=baseline)
    slower = with_speed(baseline, p50_ms=15.0, p50_high_ms=15.2)
    bl.check(slower, baseline=baseline, tolerance=0.6)
    heavier = replace(slower, size=replace(slower.size, weight_bytes=slower.size.weight_bytes + 1))
    size, speed = breaches(heavier, baseline=baseline)
    assert "size_weight_bytes" in size and "speed_cpu_p50_ms" in speed and "+50.0%" in speed


def test_a_device_that_has_gone_is_a_breach(baseline):
    assert "crashed" in breaches(replace(baseline, speed={"cpu": SpeedRecord(status="crashed")}), baseline=baseline)[0]
    assert "speed_cpu" in breaches(replace(baseline, speed={"cuda": SpeedRecord()}), baseline=baseline)[0]


def test_it_says_when_the_conditions_differ(baseline):
    moved = replace(baseline, environment=baseline.environment | {"torch": "9.0", "host": "another"})
    with pytest.warns(bl.BenchmarkWarning, match=r": torch [^;]*'9\.0'\.$"):
        bl.check(moved, baseline=baseline)
    with pytest.raises(AssertionError, match=r"torch .*'9\.0'"):
        bl.check(with_speed(moved, p50_ms=99.0), baseline=baseline)


@pytest.mark.parametrize(
    ("arguments", "error", "says"),
    [
        ({"limits": {"speed_cpu_p99": 1}}, ValueError, r"'speed_cpu_p99_ms'.*\?"),
        ({"limits": {"speed_cpu_p99_ms": "1"}}, TypeError, "'speed_cpu_p99_ms'"),
        ({}, ValueError, "`limits`"),
        ({"baseline": PATH.with_name("sweep.v1.json")}, TypeError, "Sweep"),
        ({"baseline": bl.BenchmarkResult(name="empty")}, ValueError, "baseline"),
    ],
)
def test_mistakes_are_not_breaches(baseline, arguments, error, says):
    with pytest.raises(error, match=says):
        bl.check(baseline, **arguments)


def test_a_noisy_run_does_not_pass_more_easily(baseline):
    noisy = [with_speed(baseline, p50_ms=ms, p50_high_ms=90.0) for ms in (12.9, 13.1)]
    assert [outcome(result, baseline=baseline) for result in noisy] == ["pass", "breach"]


def test_a_metric_that_goes_unchecked_is_named(baseline):
    with pytest.warns(bl.BenchmarkWarning, match=r"\bspeed\b"):
        bl.check(replace(baseline, speed={}), baseline=baseline)


def test_the_machines_own_speed_is_taken_out_of_unsteady_timings(baseline):
    def run(p50_ms, yardstick_ms, spread=0.1, **environment):
        samples = tuple(p50_ms * (1 + spread * step) for step in (-1, 0, 0, 1))
        timed = with_speed(baseline, p50_ms=p50_ms, p50_high_ms=p50_ms, yardstick_ms=yardstick_ms, samples_ms=samples)
        return replace(timed, environment=timed.environment | environment)

    bl.check(run(18, 0.18), baseline=run(10, 0.1))
    bl.check(run(10, 0.05, spread=0), baseline=run(10, 0.1, spread=0))
    for slower in (run(10, 0.06), run(18, 0.18, spread=0), run(18, 0.18, threads=99), run(18, float("nan"))):
        assert "speed_cpu_p50_ms" in breaches(slower, baseline=run(10, 0.1))[0]


def test_a_percentile_needs_enough_calls_to_pass_a_limit(baseline):
    bl.check(with_speed(baseline, calls=299, p90_ms=11.0), {"speed_cpu_p99_ms": 20})
    bl.check(with_speed(baseline, calls=100, p90_ms=11.0), {"speed_cpu_p90_ms": 20})
    with pytest.raises(bl.InconclusiveError, match="speed_cpu_p99_ms.*steps=299"):
        bl.check(with_speed(baseline, calls=100), {"speed_cpu_p99_ms": 20})


def test_a_far_worse_tail_is_a_breach_or_with_few_calls_inconclusive(baseline):
    (tail,) = breaches(with_speed(baseline, p99_ms=120.0, calls=2000), baseline=with_speed(baseline, calls=2000))
    assert "speed_cpu_p99_ms" in tail and "+900.0%" in tail
    with pytest.warns(bl.BenchmarkWarning, match="speed_cpu_p99_ms"):
        bl.check(with_speed(baseline, p99_ms=48.0, calls=20), baseline=baseline)
    with pytest.raises(bl.InconclusiveError, match="speed_cpu_p99_ms"):
        bl.check(with_speed(baseline, p99_ms=120.0, calls=20), baseline=baseline)


def test_lower_bounds_that_leave_out_the_same_are_compared(baseline):
    old, new = (replace(baseline, compute=replace(baseline.compute, macs=n, uncounted=("my::op",))) for n in (64, 640))
    with pytest.warns(bl.BenchmarkWarning, match="compute_macs"):
        assert "compute_macs" in breaches(new, baseline=old)[0]


def test_a_baseline_of_zero(baseline):
    (rise,) = breaches(baseline, baseline=with_speed(baseline, p50_ms=0.0, p50_high_ms=0.0))
    assert "speed_cpu_p50_ms" in rise and "%" not in rise


def test_a_machine_that_was_far_slower_excuses_nothing_in_silence(baseline):
    old, new = (
        with_speed(baseline, p50_ms=ms, yardstick_ms=stick, samples_ms=(1, 2, 3, 4)) for ms, stick in ((10, 1), (20, 9))
    )
    with pytest.raises(bl.InconclusiveError, match=r"speed_cpu_p50_ms.*9\.0x"):
        bl.check(new, baseline=old)


def test_wrong_outputs_neither_pass_nor_win(baseline):
    wrong = with_speed(baseline, matches_eager=False, samples_per_s=999.0)
    assert [outcome(result, {"speed_cpu_p50_ms": 20}) for result in (baseline, wrong)] == ["pass", "breach"]
    assert bl.Sweep(results=[wrong, baseline]).best() is baseline


def test_a_busy_machine_excuses_no_slowdown(baseline):
    def busy(p50_ms):
        return with_speed(baseline, p50_ms=p50_ms, notes=(Note("Other programs ran.", "busy", "disturbed"),))

    assert [outcome(busy(ms), baseline=baseline) for ms in (11, 30, 500)] == ["pass", "inconclusive", "breach"]
    assert [outcome(baseline, baseline=busy(ms)) for ms in (30, 1)] == ["inconclusive", "breach"]
    assert outcome(replace(busy(30), size=replace(baseline.size, num_params=341)), baseline=baseline) == "breach"


def test_a_comparison_is_judged_by_its_verdict_its_outputs_and_its_exact_figures(baseline):
    base = replace(baseline, speed={"cpu": baseline.speed["cpu"]}, memory={}, energy={})

    def check(ends=(0.99, 1.01), verdict="same", agrees=True, tolerance=0.02, **changes):
        speedup = Speedup(value=sum(ends) / 2, low=ends[0], high=ends[1], verdict=verdict)
        results = {"base": base, "head": replace(with_speed(base, p50_ms=99.0), **changes)}
        agreement = {"head": Agreement(agrees=agrees, max_abs_error=0.5)}
        speedups = {"head": {"cpu": speedup}}
        bl.check(bl.Comparison(results=results, speedups=speedups, agreement=agreement, tolerance=tolerance))

    check()
    check((1.2, 1.4), "faster", size=replace(base.size, num_params=1))
    with pytest.warns(bl.BenchmarkWarning, match="head"):
        check((0.95, 1.0), "inconclusive")
    with pytest.warns(bl.BenchmarkWarning, match="head"):
        check((0.87, 1.3), "inconclusive", tolerance=0.2)
    for ends in [(0.02, 1.0), (0.9, 1.0), (float("nan"),) * 2]:
        with pytest.raises(bl.InconclusiveError):
            check(ends, "inconclusive")
    for changes, says in [
        ({"ends": (0.7, 0.9), "verdict": "slower"}, r"cpu.*\+25.0%"),
        ({"agrees": False}, r"0\.5"),
        ({"size": replace(base.size, num_params=341)}, "size_num_params.*340.*341"),
    ]:
        with pytest.raises(AssertionError, match=says) as raised:
            check(**changes)
        assert not isinstance(raised.value, bl.InconclusiveError)
