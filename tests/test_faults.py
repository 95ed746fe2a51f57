"""Kills, freezes, exceptions and full disks, in real processes."""

import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import jaxdist as jd
from benchmarks.network import ROOT, results_in, unshare
from jaxdist.cluster.watchdog import Status, verdict
from tests import faulty
from tests.helpers import assert_close, examples
from tests.processes import started, until


def job(size, folder, survivors=None, **settings):
    """The exit status, results and stderr of each process that is expected to end."""
    with started(size, "-m", "tests.faulty", folder, json.dumps(settings)) as processes:
        chosen = [processes[rank] for rank in survivors or range(size)]
        outputs = [process.communicate(timeout=200) for process in chosen]
    return [(p.returncode, results_in(o), e) for p, (o, e) in zip(chosen, outputs, strict=True)]


def steps(folder):
    return [row["step"] for row in jd.read_history(folder)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"gradient_compression": "OneBit"}, {"local_steps": {"every": 25}, "save_seconds": 0.2}],
    ids=["every step", "apart"],
)
def test_sigterm_to_one_process_saves_one_step_in_all(settings, tmp_path):
    settings = settings | {"save_steps": 1000, "max_steps": 90, "pause": 0.02}
    stopped = job(2, tmp_path / "a", faults=[[1, 7, "preempt"]], **settings)
    latest = jd.SmartCheckpointManager(tmp_path / "a").get_latest_checkpoint()
    assert latest.reason == "preemption" and 7 <= latest.step < 40
    for status, _, errors in stopped:
        assert status == 143 and f"Preempted at step {latest.step}," in errors
    resumed, unbroken = (job(2, tmp_path / name, **settings) for name in "ab")
    assert [result for _, result, _ in resumed] == [result for _, result, _ in unbroken] != [[], []]
    assert steps(tmp_path / "a") == list(range(1, 91))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "fault", "cause"),
    [
        (2, "raise", "process 2 failed with ZeroDivisionError"),
        (0, "raise", "process 0 failed with ZeroDivisionError"),
        (1, "kill", "process 1 was killed"),
        (1, "exit", "process 1 exited while the others went on"),
        (2, "freeze", "communication_timeout_ms=5000; process 2 does not answer"),
        (0, "freeze", "process 0 does not answer"),
        (1, "sleep", "process 1 has not come to this step"),
    ],
)
def test_one_processs_fault_ends_the_others_with_its_cause(rank, fault, cause, tmp_path):
    survivors = sorted({0, 1, 2} - {rank})
    settings = {"communication_timeout_ms": 5000, "batch_size": 6, "save_steps": 1000}
    for status, _, errors in job(
        3, tmp_path / "a", survivors, faults=[[rank, 8, fault]], **settings
    ):
        assert status == 70 and cause in errors, errors
    resumed = faulty.make(tmp_path / "a", devices=1, **settings | {"max_steps": 9})
    resumed.fit(examples(800))
    assert resumed.get_training_stats().failed_nodes == (rank,)


@pytest.mark.slow
def test_a_lost_peer_is_put_down_to_a_frozen_process_0_which_cannot_say_why(tmp_path):
    faults = [[0, 8, "freeze"], [1, 8, "lose a peer"]]
    ((status, _, errors),) = job(2, tmp_path / "a", [1], faults=faults, save_steps=1000)
    assert status == 70 and "a collective failed; process 0 does not answer" in errors
    assert "Connection closed by peer" in errors


@pytest.mark.slow
def test_a_peers_compiling_does_not_count_as_waiting(tmp_path):
    ended = job(2, tmp_path / "a", faults=[[1, 8, "compile"]], communication_timeout_ms=5000)
    assert [status for status, _, _ in ended] == [0, 0], ended


def test_the_verdict_excuses_only_compiling_and_files():
    waiting, late = Status(True, False, 99), Status(False, False, 99)
    assert verdict({0: Status(True, True, 0)}, 3, 5)[1] == [1, 2]
    assert verdict({0: Status(True, True, 99), 1: late}, 2, 5)[1] == [1]
    assert "all processes are waiting" in verdict({0: waiting, 1: waiting}, 2, 5)[0]
    assert verdict({0: waiting, 1: Status(False, False, 4)}, 2, 5) is None
    assert verdict({0: waiting, 1: Status(True, True, 99)}, 2, 5) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_compression": "TopK", "local_steps": {"every": 4}},
        {"gradient_compression": "PowerSGD", "shard_optimizer_state": True},
    ],
    ids=["apart", "sharded"],
)
def test_another_process_count_keeps_the_mean_of_what_devices_hold(settings, tmp_path, monkeypatch):
    settings = settings | {"local_group_size": 2, "max_steps": 30}
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    job(2, tmp_path / "a", faults=[[0, 6, "preempt"]], pause=0.02, **settings)
    saved = jd.SmartCheckpointManager(tmp_path / "a").load_checkpoint().state
    trainer = faulty.make(tmp_path / "a", devices=8, **settings)
    assert 6 <= trainer.restore() < 30
    before = sorted((np.array(x) for x in jax.tree.leaves(saved)), key=lambda x: (x.ndim, x.mean()))
    after = sorted(
        (np.array(x) for x in jax.tree.leaves(trainer.state)), key=lambda x: (x.ndim, x.mean())
    )
    assert_close([x.mean() for x in after], [x.mean() for x in before])
    assert any(x.shape[:1] == (4,) and x.std(0).any() for x in before)


def run_in_child(folder, cache, results):
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_disable_most_optimizations", True)
    jd.simulate_devices(2)
    settings = {"gradient_compression": jd.PowerSGD(2), "save_steps": 2, "max_checkpoints": 2}
    trainer = faulty.make(folder, max_steps=20, **settings)
    begun = [jd.every(1, lambda _, result: result.step > 1 or results.send(time.monotonic()))]
    history = trainer.fit(examples(64), hooks=begun, progress=False)
    results.send((time.monotonic(), faulty.digest(trainer), [row["loss"] for row in history]))


@pytest.mark.slow
def test_50_runs_killed_at_random_moments_end_as_the_unbroken_one(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.test_faults", "orbax.checkpoint", "jaxdist.training.trainer"]
    )

    def run(name, kill_after=None):
        ours, theirs = context.Pipe()
        arguments = tmp_path / name, str(tmp_path / "cache"), theirs
        child = context.Process(target=run_in_child, args=arguments)
        child.start()
        theirs.close()
        messages = [ours.recv()]
        if kill_after is not None:
            time.sleep(kill_after)
            child.kill()
        elif isinstance(messages[0], float):
            messages.append(ours.recv())
        child.join()
        return messages

    began, (ended, *expected) = run("unbroken")
    in_a_save = 0
    for trial, moment in enumerate(np.random.default_rng(0).uniform(0, ended - began, 50)):
        folder = tmp_path / str(trial)
        run(folder.name, moment)
        in_a_save += any(folder.glob("checkpoints/.*"))
        assert list(run(folder.name)[-1][1:]) == expected
        assert steps(folder) == list(range(1, 21))
        assert sorted(os.listdir(folder / "checkpoints")) == ["18", "20"]
        assert {*os.listdir(folder)} == {*os.listdir(tmp_path / "unbroken")}
    assert in_a_save > 5


FILL_THE_DISK = """
import subprocess, sys, numpy as np, jaxdist as jd
with jd.SmartCheckpointManager(sys.argv[1]) as manager:
    manager.create_checkpoint(1, np.arange(9))
    manager.wait()
    subprocess.run(sys.argv[2], shell=True)
    manager.create_checkpoint(2, np.random.default_rng(0).random(1_000_000))
    print("went on")
"""
CHECK_THE_DISK = """
import os, sys, jaxdist as jd
manager = jd.SmartCheckpointManager(sys.argv[1])
print(manager.load_checkpoint().state, os.listdir(manager.folder / "checkpoints"))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "reason"),
    [("true", "No space left"), ("mount -r --bind {0} {0}", "Read-only")],
    ids=["full", "read-only"],
)
def test_a_background_save_that_fails_is_an_error_and_spares_the_others(action, reason, tmp_path):
    fill, check = (
        shlex.join(
            [sys.executable, "-c", code, str(tmp_path), action.format(tmp_path / "checkpoints")]
        )
        for code in (FILL_THE_DISK, CHECK_THE_DISK)
    )
    script = f"mount -t tmpfs -o size=2m none {tmp_path}; {fill}; echo status $?; {check}"
    done = subprocess.run(
        [*unshare(), "sh", "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["went on", "status 1", "[0 1 2 3 4 5 6 7 8] ['1']"], (
        done.stderr
    )
    assert "OSError: Could not save" in done.stderr and reason in done.stderr


@pytest.mark.slow
def test_a_live_job_keeps_its_folder_and_a_dead_one_does_not(tmp_path):
    settings = json.dumps({"faults": [[0, 12, "sleep"]], "devices": 1})
    with started(1, "-m", "tests.faulty", tmp_path / "a", settings):
        until((tmp_path / "a.0.12").exists)
        with pytest.raises(ValueError, match="another job"):
            faulty.make(tmp_path / "a", devices=1).fit(examples(800))
    assert len(faulty.make(tmp_path / "a", devices=1).fit(examples(800))) == 30


OWN_START = """
import os, sys, jax, numpy as np, jaxdist as jd
address = "127.0.0.1:" + os.environ["JAXDIST_PORT"]
jax.distributed.initialize(address, 2, int(os.environ["RANK"]), coordinator_bind_address=address,
                           cluster_detection_method="deactivate")
manager = jd.SmartCheckpointManager(sys.argv[1])
manager.create_checkpoint(1, {"same": np.ones(3)})
print(manager.load_checkpoint().state)
for attempt in (
    lambda: manager.create_checkpoint(2, {"own": np.full(3, jax.process_index())}),
    lambda: jd.SmartCheckpointManager(sys.argv[1] + os.environ["RANK"]).create_checkpoint(1, 1),
):
    try:
        attempt()
    except ValueError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_job_that_jax_started_saves_and_refuses_what_is_not_shared(tmp_path):
    with started(2, "-c", OWN_START, tmp_path / "a") as processes:
        for output, errors in [process.communicate(timeout=120) for process in processes]:
            assert "{'same': array([1., 1., 1.])}" in output, errors
            assert "different values of 'own'" in output and "Process 1 does not see" in output
