"""Telemetry, bottlenecks, profiles, patterns and hooks."""

import json
import logging
import sys
import time
import types

import jax
import numpy as np
import pytest

import jaxdist as jd
from jaxdist.monitor.bottlenecks import Effort, find_bottlenecks
from jaxdist.monitor.sensors import Sensors
from jaxdist.monitor.telemetry import Telemetry
from jaxdist.monitor.timeline import Timeline
from tests.helpers import (
    assert_same,
    batches,
    counting_compiles,
    examples,
    loss,
    snapshot,
    step_program,
    trainer_for,
)

Sample = jd.GpuTelemetrySample


def kinds(stats):
    return [found.kind for found in stats.bottlenecks]


def test_nothing_is_invented_and_telemetry_shows_in_all_three_reports(capsys, caplog):
    trainer = trainer_for()
    trainer.step(examples(24))
    stats = trainer.get_training_stats()
    assert not (
        stats.gpu_utilization or stats.memory_usage or stats.bottlenecks or stats.failed_nodes
    )
    assert stats.communication_overhead is stats.link_mb_s is stats.performance_trend is None
    assert stats.batch_sizes == (6, 6, 6, 6) and "not measured" in trainer.training_stats_report()
    for device, sample in enumerate([Sample(0.69, 0.96), Sample(0.5, 0.97), Sample(0.7, 0.95)]):
        trainer.record_gpu_telemetry(device, sample)
    stats = trainer.get_training_stats()
    assert stats.gpu_utilization == {0: 0.69, 1: 0.5, 2: 0.7}
    assert kinds(stats) == ["low_utilization", "high_memory"]
    assert jd.TrainingStats.from_json(stats.to_json()) == stats
    with caplog.at_level(logging.INFO, "jaxdist"):
        trainer.log_training_stats()
    assert capsys.readouterr().out == ""
    trainer.print_training_stats()
    assert capsys.readouterr().out == caplog.messages[-1] + "\n"
    assert "device 1 is 50% busy; 2 device(s)" in caplog.text


def test_bad_telemetry_records_nothing_and_samples_expire():
    now = [0.0]
    telemetry = Telemetry([0, 1], lambda: now[0])
    for device in (2, -1, "0", True, 0.0):
        with pytest.raises(ValueError, match="Unknown device"):
            telemetry.record(device, Sample(0.5))
    for field in (
        "utilization",
        "memory_usage",
        "temperature_celsius",
        "communication_bandwidth_mb_s",
    ):
        for value in (np.nan, -400, np.inf):
            with pytest.raises(ValueError, match=field):
                telemetry.record(0, Sample(**{field: value}))
    with pytest.raises(ValueError, match="utilization=85"):
        Sample(85)
    assert not telemetry.latest("utilization") and not telemetry.unstable()
    for _ in range(1000):
        telemetry.record(np.int64(1), Sample(np.float32(0.5), temperature_celsius=90))
    assert len(telemetry.values("utilization")[1]) < 100 and telemetry.unstable()
    now[0] = 61
    assert not telemetry.latest("utilization") and not telemetry.unstable()


@pytest.mark.parametrize(
    ("variables", "names", "expected"),
    [
        ({}, "aaaa", [0.1, 0.2]),
        ({"CUDA_VISIBLE_DEVICES": "3, 1"}, "aaaa", [0.4, 0.2]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-2,MIG-1"}, "abab", [0.3, None]),
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, "abab", [None, None]),
        ({"CUDA_VISIBLE_DEVICES": "3,1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "abab", [0.4, 0.2]),
    ],
)
def test_nvmls_devices_are_matched_to_jaxs(variables, names, expected, monkeypatch):
    import pynvml as real

    fakes = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": lambda i: i,
        "nvmlDeviceGetName": lambda i: names[i],
        "nvmlDeviceGetUUID": lambda i: f"GPU-{i}abc",
        "nvmlDeviceGetUtilizationRates": lambda i: real.c_nvmlUtilization_t(gpu=10 * (i + 1)),
        "nvmlDeviceGetTemperature": lambda i, sensor: 60,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(real, name, fake)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    memory = {"bytes_in_use": 1, "bytes_limit": 4}
    devices = [
        types.SimpleNamespace(
            id=8 + i, local_hardware_id=i, platform="gpu", memory_stats=memory.copy
        )
        for i in range(2)
    ]
    samples = Sensors(devices).read()
    assert [samples[8 + i].utilization for i in range(2)] == expected
    assert samples[9].memory_usage == 0.25 and not Sensors(jax.devices()).read()


@pytest.mark.parametrize(
    ("later", "trend"), [(1.06, "degrading"), (1.04, "stable"), (0.94, "improving")]
)
def test_the_trend_compares_the_last_two_windows(later, trend):
    now = [0.0]
    timeline = Timeline(lambda: now[0], 0)
    for seconds in [9.0] * 1000 + [1.0] * 50 + [later] * 50:
        with timeline.doing("devices"):
            now[0] += seconds
        now[0] += 100  # an evaluation
        timeline.launched(8, False)
    assert timeline.trend() == trend and timeline.pace().step == pytest.approx(later)


@pytest.mark.parametrize(
    ("measured", "efforts", "expected"),
    [
        ({"communication_overhead": 0.3, "link_mb_s": 1}, [Effort(0.03, 0, 0.1)] * 2, []),
        ({"communication_overhead": 0.5, "link_mb_s": 1000}, [], ["communication"]),
        ({"communication_overhead": 0.5, "link_mb_s": 20}, [], ["communication", "low_bandwidth"]),
        ({}, [Effort(0.05), Effort(0.06)], ["slow_input"]),
        ({}, [Effort(0, 0), Effort(0.05, 0.04)], ["straggler"]),
        ({}, [Effort(processor=0.05), Effort(processor=0.1)], ["straggler"]),
    ],
)
def test_each_bottleneck_follows_from_its_measurement(measured, efforts, expected):
    stats = jd.TrainingStats(9, 0, 1.0, None, None, 0, step_time=0.1, **measured)
    assert [
        found.kind for found in find_bottlenecks(stats, dict(enumerate(efforts)), 1e6)
    ] == expected


def test_a_slow_loader_is_named_in_fit_and_in_an_own_loop():
    def slowly(position=0):
        for batch in batches(25)[position:]:
            time.sleep(0.1)
            yield batch

    fitted, driven = trainer_for(epochs=1, devices=1), trainer_for(devices=1)
    fitted.fit(slowly)
    for batch in slowly():
        driven.step(batch)
    assert (
        kinds(fitted.get_training_stats()) == kinds(driven.get_training_stats()) == ["slow_input"]
    )


def test_the_link_is_measured_at_its_interval_and_nothing_else_waits(monkeypatch):
    trainer, waits = trainer_for(bandwidth_monitor_interval=10), []
    settle = trainer._run.settle
    monkeypatch.setattr(trainer._run, "settle", lambda: (waits.append(1), settle()))
    for number, batch in enumerate(batches(25), 1):
        trainer.step(batch)
        assert len(trainer.history) == max(number - 4, number // 10 * 10, 0)
    assert len(waits) == 2 and [step for step, *_ in trainer.monitor.link_history] == [10, 20]
    stats = trainer.get_training_stats()
    assert 0 < stats.communication_overhead <= 1 and stats.link_mb_s > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_compression": jd.Quantize()},
        {"local_steps": jd.DiLoCo(2), "async_param_updates": True},
    ],
    ids=str,
)
def test_profiling_changes_no_result(settings):
    plain, profiled = (
        trainer_for(batch_size=8, epochs=2, local_group_size=2, profile_interval=n, **settings)
        for n in (0, 7)
    )
    histories = [trainer.fit(examples(56)) for trainer in (plain, profiled)]
    assert_same(snapshot(plain), snapshot(profiled))
    assert histories[0][-1]["wire_bytes"] == histories[1][-1]["wire_bytes"]
    assert [row["step"] for row in histories[1] if "profile" in row] == [7, 14]
    phases = histories[1][-1]["profile"]
    assert list(phases) == ["input", "compute", "compress", "communicate", "update", "save"]
    assert phases["compute"] > 0 and phases["communicate"] > 0 and phases["update"] > 0
    assert profiled.get_training_stats().profile.phases() == phases


def test_a_slow_gradient_shows_as_compute():
    def slow(params, batch, key):
        jax.debug.callback(lambda: time.sleep(0.2))
        return loss(params, batch)

    profile = trainer_for(slow, devices=1, profile_interval=1, epochs=1).fit(
        [examples(8)] * 1, progress=False
    )[0]["profile"]
    assert profile["compute"] >= 0.2 and profile["communicate"] == 0


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({}, (1, 0, 0)),
        ({"sync_strategy": jd.Hierarchical()}, (2, 1, 0)),
        ({"sync_strategy": jd.Ring()}, (0, 0, 10)),
        ({"gradient_compression": jd.PowerSGD(1)}, (2, 0, 0)),
        ({"gradient_compression": jd.Selective(jd.PowerSGD(1), start_step=2)}, (2, 0, 0)),
        ({"gradient_compression": jd.Selective(jd.PowerSGD(1), start_step=9)}, (1, 0, 0)),
    ],
    ids=str,
)
def test_patterns_count_the_collectives_that_run(settings, counts):
    trainer = trainer_for(devices=6, local_group_size=2, **settings)
    assert trainer.communication_patterns() == jd.CommunicationPatterns()
    for batch in batches(4):
        trainer.step(batch)
    patterns, steps = trainer.communication_patterns(), trainer.history
    with counting_compiles() as compiles:
        trainer.communication_patterns()
    a_second = patterns.gradient_sync_frequency
    found = patterns.allreduce_frequency, patterns.allgather_frequency, patterns.p2p_frequency
    assert np.array(found) / a_second == pytest.approx(counts) and not compiles
    assert sorted(hotspot.source_node for hotspot in patterns.hotspots) == [0, 1, 2]
    sent = steps[-1]["wire_bytes"] - steps[-2]["wire_bytes"]
    for hotspot in patterns.hotspots:
        assert hotspot.traffic_volume * 1e6 / a_second == pytest.approx(sent, abs=1)
        assert 0 < hotspot.congestion_score <= 1
    assert patterns.modelled == (not counts[2])
    assert jd.CommunicationPatterns.from_json(patterns.to_json()) == patterns


def test_patterns_see_what_xla_adds_and_how_rarely_replicas_meet():
    sharded = trainer_for(shard_optimizer_state=True)
    apart = trainer_for(local_steps=jd.DiLoCo(4))
    for batch in batches(16):
        sharded.step(batch), apart.step(batch)
    text = step_program(sharded, examples(24)).lower().compile().as_text()
    patterns = sharded.communication_patterns()
    gathers = patterns.allgather_frequency / patterns.gradient_sync_frequency
    assert gathers == pytest.approx(text.count(" all-gather(")) and gathers > 0
    a_step = (
        apart.communication_patterns().gradient_sync_frequency
        * apart.get_training_stats().step_time
    )
    assert a_step == pytest.approx(0.25)


def test_trackers_get_every_row_once_with_its_validation(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    seen = []
    hooks = [
        jd.log_to(lambda values, step: seen.append((step, values))),
        jd.TensorBoard(tmp_path / "tb"),
    ]
    for epochs in (1, 2):
        history = trainer_for(batch_size=8, epochs=epochs, output_dir=tmp_path).fit(
            examples(56), examples(8), hooks
        )
    assert [step for step, _ in seen] == list(range(1, 15))
    assert seen[6][1]["validation/loss"] == history[6]["validation"]["loss"]
    losses = {}
    for file in (tmp_path / "tb").iterdir():
        records = file.read_bytes()
        while records:  # a length, its checksum, the event, and its checksum
            length = int.from_bytes(records[:8], "little")
            event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
            losses |= {(event.step, v.tag): v.simple_value for v in event.summary.value}
    assert losses[14, "loss"] == pytest.approx(history[-1]["loss"])


def test_a_trace_is_written_and_the_step_has_named_scopes(tmp_path):
    trainer = trainer_for(batch_size=8, epochs=1, gradient_compression=jd.Half())
    trainer.fit(examples(56), hooks=[jd.Trace(tmp_path, 3, 99)])
    assert list(tmp_path.rglob("*.xplane.pb"))
    text = step_program(trainer, examples(8)).lower().as_text(debug_info=True)
    assert all(f"{scope}/" in text for scope in ("compute", "compress", "communicate", "update"))


def test_the_monitor_feeds_adaptive_saves_and_the_autoscaler(tmp_path, monkeypatch):
    class Provider(jd.NodeProvider):
        asked = ()

        def nodes(self):
            return 2

        def scale_to(self, nodes):
            self.asked += (nodes,)

        def seconds_since_change(self):
            return 0 if self.asked else 999

    provider, flags = Provider(), []
    trainer = trainer_for(
        devices=2, batch_size=8, epochs=1, output_dir=tmp_path, adaptive_saves=True
    )
    monkeypatch.setattr(
        trainer._keeper.manager, "should_checkpoint", lambda step, unstable: flags.append(unstable)
    )

    def record(trainer, result):
        if result.step in (3, 4):
            trainer.record_gpu_telemetry(result.step - 3, Sample(0.95, temperature_celsius=95))
        assert bool(provider.asked) == (result.step > 4)

    trainer.fit(examples(56), hooks=[record, jd.AutoScaler().hook(provider, every_seconds=0)])
    assert provider.asked == (3,) and flags == [False] * 2 + [True] * 5
    assert json.loads((tmp_path / "monitor.json").read_text())["temperatures"] == {"0": 95, "1": 95}


def test_a_missing_extra_is_named(monkeypatch, tmp_path, caplog):
    for name in ("plotly", "tensorboardX", "optuna"):
        monkeypatch.setitem(sys.modules, name, None)
    trainer = trainer_for(batch_size=8, epochs=1, output_dir=tmp_path, auto_tuning=True)
    assert len(trainer.fit(examples(8))) == 1 and caplog.text.count("pip install plotly") == 1
    attempts = {
        "plotly": lambda: jd.report(tmp_path),
        "tensorboardX": lambda: jd.TensorBoard(tmp_path),
        "optuna": lambda: trainer.optimize_hyperparameters(float),
    }
    for name, attempt in attempts.items():
        with pytest.raises(ImportError, match=f"pip install {name}"):
            attempt()


def test_a_stall_counts_in_fit_or_if_it_recurs_and_a_pause_does_not():
    def input_seconds(activity, every):
        now = [0.0]
        timeline = Timeline(lambda: now[0], 0)
        for step in range(1, 121):
            with timeline.doing(activity):
                now[0] += 50 * (step % every == 0)
            timeline.launched(8, True)
        return timeline.pace().idle_for_input

    assert input_seconds("input", 100) == input_seconds("caller", 50) == 1
    assert input_seconds("caller", 100) == 0


def test_time_throughput_and_a_reported_bandwidth():
    trainer, began = trainer_for(local_group_size=2), time.perf_counter()
    for batch in batches(3):
        trainer.step(batch)
    trainer.record_gpu_telemetry(0, Sample(communication_bandwidth_mb_s=1e-9))
    stats = trainer.get_training_stats()
    assert 0 < stats.training_time < time.perf_counter() - began
    assert stats.average_throughput * stats.training_time == pytest.approx(72)
    assert stats.link_mb_s == 1e-9
    assert {spot.congestion_score for spot in trainer.communication_patterns().hotspots} == {1}


def test_a_result_and_a_plan_compare_and_round_trip():
    first, second = ([t.step(b) for b in batches(2)] for t in (trainer_for(), trainer_for()))
    assert first == second and first[0] != first[1]
    plan = jd.compression_plan(trainer_for().params, jd.Quantize())
    for record in (first[1], plan):
        assert type(record).from_json(record.to_json()) == record
