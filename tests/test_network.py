"""The bytes that we report, against the kernel's counter between network namespaces."""

import numpy as np
import pytest

import jaxdist as jd
from benchmarks.network import run_hosts

pytestmark = pytest.mark.slow

COMPRESSORS = [
    None,
    jd.Half(),
    jd.Half("bf16"),
    jd.PowerSGD(16),
    jd.Quantize(),
    jd.OneBit(),
    jd.TopK(),
    jd.RandomK(),
    jd.AdaptiveTopK(),
]


def measure(hosts, devices, settings):
    """For each configuration, a host's bytes a step: ours, and the kernel's."""
    configs = [jd.DistributedConfig(**fields).to_json() for fields in settings]
    results = run_hosts(
        ["-m", "tests.jobs", str(devices), "count_bytes", *configs], hosts=hosts, rate=None
    )
    return np.mean([[(r["reported"], r["kernel"]) for r in host] for host in results], 0)


@pytest.mark.parametrize("hosts", [2, 4])
def test_reported_bytes_agree_with_the_kernel(hosts):
    # The first sends almost nothing in as many collectives as any, which measures the overhead.
    settings = [{"gradient_compression": c} for c in (jd.PowerSGD(1), *COMPRESSORS)]
    settings += [{"sync_strategy": s} for s in (jd.Ring(), jd.Tree(), jd.Pipelined())]
    settings += [{"local_steps": jd.DiLoCo(3)}, {"async_param_updates": True}]
    (ours, kernel), *counts = measure(hosts, 1, settings)
    overhead = kernel - ours
    assert 0 < overhead < 8000 * hosts
    for fields, (ours, kernel) in zip(settings[1:], counts, strict=True):
        assert ours <= kernel <= 1.05 * ours + overhead, fields


def test_a_hierarchical_host_of_two_devices_sends_what_one_device_would():
    settings = [
        {"sync_strategy": jd.Hierarchical(), "gradient_compression": compressor}
        for compressor in (None, jd.PowerSGD(32), jd.Quantize())
    ]
    one, (*two, flat) = measure(2, 1, settings), measure(2, 2, [*settings, {}])
    np.testing.assert_allclose(two, one, rtol=0.04)
    assert flat[0] == pytest.approx(flat[1], rel=0.05) and flat[1] > 1.4 * one[0, 1]


def test_the_traffic_of_each_pair_of_four_hosts_agrees_with_the_kernel():
    names = ["AllReduce", "Ring", "Tree"]
    hosts = run_hosts(["-m", "tests.jobs", "1", "count_traffic", *names], hosts=4, rate=None)
    for name, *results in zip(names, *hosts, strict=True):
        ours, kernel = ([result[key] for result in results] for key in ("ours", "kernel"))
        np.testing.assert_allclose(ours, kernel, rtol=0.02, atol=8000, err_msg=name)


def test_a_planted_fault_is_named_and_a_healthy_run_has_none(tmp_path):
    first, second = run_hosts(["-m", "tests.jobs", "1", "plant_faults", str(tmp_path)], rate=None)
    for results in (first, second):
        assert {r["name"]: [b["kind"] for b in r["found"]] for r in results} == {
            "none": [],
            "loader": ["slow_input"],
            "process": ["straggler"],
            "device": ["straggler"],
            "link": ["communication", "low_bandwidth"],
        }, results
    assert "process 1 spends" in (tmp_path / "process" / "report.html").read_text()
    assert "No bottleneck was found" in (tmp_path / "none" / "report.html").read_text()


def test_a_change_of_the_link_is_seen_and_all_hosts_switch_strategy_together():
    (first,), (second,) = run_hosts(["-m", "tests.jobs", "1", "change_the_link"])
    assert first == second and first["error"] < 1e-6
    assert first["rates"][1] < first["rates"][0] / 2
    assert first["strategies"][:3] == ["None"] * 3
