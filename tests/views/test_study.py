"""A study's tables and figures."""

import math
import pickle
from dataclasses import replace
from itertools import combinations

import pytest

import benchmark_lib as bl
from benchmark_lib.data.judgements import ScoreRecord, Speedup
from benchmark_lib.data.limits import checked_limits
from benchmark_lib.data.metrics import ComputeRecord, SizeRecord, SpeedRecord
from benchmark_lib.views.latex import escaped


def result(name, ms, weight_bytes=2**20, point=None, **compute):
    speed = SpeedRecord(p50_ms=ms, p50_low_ms=0.97 * ms, p50_high_ms=1.03 * ms, calls=500)
    size = SizeRecord(num_params=1000, weight_bytes=weight_bytes)
    return bl.BenchmarkResult(
        name=name,
        size=size,
        compute=ComputeRecord(**{"macs": 10**9} | compute),
        speed={"cpu": speed},
        point=point or {},
    )


def comparison_of(*results, wrong_examples=None):
    base_ms = results[0].speed["cpu"].p50_ms
    speedups = {}
    for one in results:
        value = base_ms / one.speed["cpu"].p50_ms
        reach = 1 if one is results[0] else 1.03
        verdict = "faster" if value > 1.06 else "slower" if value < 0.94 else "same"
        speedups[one.name] = {"cpu": Speedup(value=value, low=value / reach, high=value * reach, verdict=verdict)}
    scores = {
        one.name: ScoreRecord(value=1 - wrong / 200, per_example=(0.0,) * wrong + (1.0,) * (200 - wrong))
        for one, wrong in zip(results, wrong_examples or (), strict=False)
    }
    return bl.Comparison(results={one.name: one for one in results}, speedups=speedups, scores=scores)


def bold_rows(found, key):
    return sorted(row for row, _ in found._study().table(key).bold)


def test_a_whole_table():
    found = comparison_of(
        result("float", 12.0, 46_796_608), result("int_8 & 50%", 4.0, 11_800_000), wrong_examples=(10, 12)
    )
    assert found.to_latex(["size_weight_bytes", "speed_cpu_p50_ms", "score"]).splitlines()[1:] == [
        r"\begin{tabular}{lrr@{\,}lr@{\,}l}",
        r"\toprule",
        r"Model & Weights (MiB) & \multicolumn{2}{c}{Latency p50 (ms)} & \multicolumn{2}{c}{Score} \\",
        r"\midrule",
        r"float & 44.6 & 12.00 & {\scriptsize [11.64, 12.36]} & 0.950 & {\scriptsize [0.910, 0.976]} \\",
        r"int\_8 \& 50\% & \textbf{11.3} & \textbf{4.00} & {\scriptsize [3.88, 4.12]} "
        r"& 0.940 & {\scriptsize [0.898, 0.969]} \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert r"| int\_8 \& 50% | **4\.00** \[3.88, 4.12\] |" in found.to_markdown(columns="speed_cpu_p50_ms")
    assert "Speed-up" in found.to_latex()


def test_bold_needs_evidence():
    close = comparison_of(result("a", 10), result("b", 5), result("c", 5.1), wrong_examples=(2, 40, 45))
    assert bold_rows(close, "speed_cpu_p50_ms") == bold_rows(close, "speedup_cpu") == []
    assert bold_rows(close, "size_num_params") == [] and bold_rows(close, "score") == [0]
    tied = comparison_of(result("a", 10), result("b", 5, 1000), result("c", 2, 1000))
    assert bold_rows(tied, "size_weight_bytes") == [1, 2] and bold_rows(tied, "speedup_cpu") == [2]


@pytest.mark.parametrize(("bound", "bold"), [(10**8, []), (10**10, [1])])
def test_a_lower_bound_is_marked_and_never_wins(bound, bold):
    found = comparison_of(result("a", 1), result("b", 1, macs=5 * 10**8), result("c", 1, macs=bound, uncounted=("x",)))
    assert bold_rows(found, "compute_macs") == bold and r"$\geq$" in found.to_latex("compute_macs")


@pytest.mark.parametrize(("ms", "bold"), [(9.0, []), (5.0, [1])])
def test_a_sweeps_timings_must_win_by_more_than_runs_differ(ms, bold):
    sweep = bl.Sweep(results=[result("a", 10.0, point={"my_axis": 1}), result("b", ms, point={"my_axis": 2})])
    assert bold_rows(sweep, "speed_cpu_p50_ms") == bold and r"my\_axis & " in sweep.to_latex()


def test_a_model_that_did_not_run_is_not_the_smallest():
    broken = replace(result("broken", 1, 40), speed={"cpu": SpeedRecord(status="crashed")})
    found = comparison_of(result("a", 1, 2**23), result("b", 1, 2**21), broken)
    assert bold_rows(found, "size_weight_bytes") == [1] and "(MiB)" in found.to_latex("size_weight_bytes")


def test_names_stay_text():
    assert escaped("[a]\n\\b^~{}") == r"{[}a{]} \textbackslash{}b\textasciicircum{}\textasciitilde{}\{\}"


@pytest.mark.parametrize("method", ["to_latex", "to_markdown"])
def test_an_unknown_column_lists_the_right_ones(method):
    with pytest.raises(ValueError, match="Unknown column 'latency'.*'speed_cpu_p50_ms'"):
        getattr(comparison_of(result("a", 1)), method)(columns=["latency"])


def test_a_dozen_candidates_are_told_apart_without_colour():
    results = [result(f"pruned variant {n}", 10 - n / 10, 2**20 + n, point={"n": n, "size": 1}) for n in range(12)]
    found = comparison_of(*results, wrong_examples=range(12))
    pareto = found.plot("pareto", ["speed_cpu_p50_ms", "score"])
    pareto.draw_without_rendering()
    names = [text for text in pareto.axes[0].texts if text.get_text()]
    assert len(names) == 12 and len(pareto.axes[0].containers) == 24
    assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in combinations(names, 2))
    for figure in (pareto, found.plot("radar"), bl.Sweep(results=results).plot(x="size")):
        looks = {(line.get_marker(), line.get_markerfacecolor() == "white") for line in figure.axes[0].lines}
        assert len({look for look in looks if look[0] in set("osD^vP")}) == 12


def test_machines_and_cost_carry_the_interval():
    found = bl.Capacity(rate_per_s=50.0, low=40.0, high=62.5)
    machines, cost = found.machines_for(1000), pickle.loads(pickle.dumps(found.cost_per_million(1.8)))
    assert (machines, machines.low, machines.high, f"{machines}") == (25, 16, 25, "25")
    assert (cost, cost.low, cost.high) == pytest.approx((10, 8, 12.5)) and "no real load" in repr(cost)
    for wrong in (0, -1, math.inf, math.nan):
        with pytest.raises(ValueError, match="rate_per_s"):
            found.machines_for(wrong)
    with pytest.raises(ValueError, match="too slow"):
        bl.Capacity(rate_per_s=0.0, reason="It is too slow.").cost_per_million(1)


def test_limits_take_units():
    limits = {
        "speed_cpu_p99_ms": "1.5s",
        "memory_cuda:0_peak_mib": "24GiB",
        "size_weight_bytes": "2 MB",
        "size_sparsity": "70%",
    }
    assert list(checked_limits(limits).values()) == [1500, 24 * 1024, 2e6, 0.7]
    with pytest.raises(ValueError, match="'KiB', 'MiB'"):
        checked_limits({"memory_cpu_peak_mib": "24gb"})
