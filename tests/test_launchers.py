"""One unchanged script under our launcher, torchrun, Open MPI and Slurm; and scaling."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import jaxdist as jd
from benchmarks.network import ROOT, results_in, unshare
from jaxdist.cluster.spec import spec_from_environment
from tests import faulty
from tests.helpers import assert_close, examples
from tests.processes import free_port, running, started, until

LAUNCH = [sys.executable, "-m", "jaxdist", "launch"]
SCRIPT = ROOT / "tests" / "faulty.py"


def finish(command, **variables):
    with running(command, **variables) as process:
        output, errors = process.communicate(timeout=300)
    return process.returncode, results_in(re.sub(r"(?m)^\[\d\] ", "", output)), errors


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    trainer = faulty.make(tmp_path_factory.mktemp("alone"), devices=1)
    trainer.fit(examples(800))
    return trainer.params


def check(results, expected, folder, size):
    assert [result["size"] for result in results] == [size] * size
    assert_close(np.array(results[0]["weights"]), expected["w2"][0], atol=1e-4)
    assert [row["step"] for row in jd.read_history(folder)] == list(range(1, 31))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jaxdist", "torchrun", "mpirun"])
def test_the_script_runs_under(name, expected, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable]
    command = {
        "jaxdist": [*LAUNCH, "-n", 2, "--devices", 2],
        "torchrun": [*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}"],
        "mpirun": mpirun,
    }[name]
    isolated = [*unshare(), "--uts", "sh", "-c", 'hostname localhost; ip link set lo up; "$@"', "-"]
    status, results, errors = finish([*isolated, *command, SCRIPT, tmp_path / "a", "{}"])
    assert status == 0, errors
    check(results, expected, tmp_path / "a", 2)
    assert results[0]["devices"] == (4 if name == "jaxdist" else 2)


@pytest.mark.slow
def test_the_batch_script_runs_under_slurm_and_goes_on_when_requeued(expected, tmp_path):
    settings = json.dumps({"faults": [[0, 7, "wait"]], "pause": 0.3})
    command = [*unshare(), "--uts", "bash", ROOT / "tests" / "slurm.sh", tmp_path, SCRIPT, settings]
    status, _, errors = finish(command, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert status == 0, errors
    log = (tmp_path / "job.log").read_text()
    assert log.count("Preempted at step") == 2, log
    check(results_in(log), expected, tmp_path / "a", 2)
    check(results_in((tmp_path / "alone.log").read_text()), expected, tmp_path / "b", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "fault", "size", "said"),
    [
        (["-n", 2], [1, 12, "kill"], 2, "process 1 failed first: Killed (signal 9)"),
        (["-n", 2, "--min-processes", 1], [1, 12, "raise"], 1, "restart 1 of 3, as 1 processes"),
        (["-n", 2, "--max-restarts", 0], [0, 7, "grow"], 3, "resizing from 2 to 3"),
        (["-n", 1, "--max-restarts", 0], [0, 7, "grow"], 2, "resizing from 1 to 2"),
    ],
    ids=["same size", "smaller", "autoscaled", "from one"],
)
def test_a_restart_resumes_with_the_same_global_batch(
    options, fault, size, said, expected, tmp_path
):
    settings = json.dumps({"faults": [fault], "pause": 0.1})
    status, results, errors = finish([*LAUNCH, *options, SCRIPT, tmp_path / "a", settings])
    assert status == 0 and said in errors, errors
    check(results, expected, tmp_path / "a", size)


def test_restarts_are_bounded_and_the_first_cause_is_the_status(tmp_path):
    script = tmp_path / "fails.py"
    script.write_text(
        "import os, sys\nprint(sys.argv[1:], file=sys.stderr)\nexit(5 * int(os.getenv('RANK')))"
    )
    status, _, errors = finish([*LAUNCH, "-n", 2, "--max-restarts", 2, script, "-n", "a b"])
    assert status == 5 and errors.count("[1] ['-n', 'a b']\n") == 3
    assert errors.count("process 1 failed first: status 5") == 3


PARENT = """
import os, signal, subprocess, sys, time
child = subprocess.Popen(["sleep", "300"])
signal.signal(signal.SIGUSR1, lambda *_: print("usr1"))
print(os.getpid(), child.pid)
time.sleep(300)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_signals_are_passed_on_and_no_orphan_stays(number, tmp_path):
    def alive(pid):
        try:
            return "zombie" not in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return False

    (tmp_path / "parent.py").write_text(PARENT)
    with running([*LAUNCH, "-n", 2, tmp_path / "parent.py"]) as launcher:
        pids = [pid for _ in range(2) for pid in launcher.stdout.readline().split()[1:]]
        assert len(pids) == 4 and all(map(alive, pids))
        launcher.send_signal(signal.SIGUSR1)
        assert {launcher.stdout.readline() for _ in range(2)} == {"[0] usr1\n", "[1] usr1\n"}
        launcher.send_signal(number)
        assert launcher.wait(60) == (143 if number == signal.SIGTERM else -number)
        until(lambda: not any(map(alive, pids)), 30)


def test_slurms_and_open_mpis_variables():
    batch = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
    assert spec_from_environment(batch) == spec_from_environment(batch | {"WORLD_SIZE": "4"})
    assert spec_from_environment(batch).world_size == 1
    step = batch | {
        "SLURM_STEP_NUM_TASKS": "4",
        "SLURM_STEP_TASKS_PER_NODE": "2(x2)",
        "SLURM_STEP_NODELIST": "r[2,4]gpu[08-11,20],cpu3",
    }
    spec = spec_from_environment(step)
    assert (spec.rank, spec.local_rank, spec.coordinator_addr[:-6]) == (3, 1, "r2gpu08")
    assert spec != spec_from_environment(step | {"SLURM_STEP_ID": "1"})
    assert spec_from_environment(step | {"CUDA_VISIBLE_DEVICES": "1"}).local_rank is None
    names = {"SIZE": "8", "RANK": "5", "LOCAL_SIZE": "1", "LOCAL_RANK": "0"}
    mpi = step | {f"OMPI_COMM_WORLD_{name}": value for name, value in names.items()}
    with pytest.raises(ValueError, match="MASTER_ADDR is not set"):
        spec_from_environment(mpi)
    given = {"MASTER_ADDR": "a", "MASTER_PORT": "9"}
    assert spec_from_environment(mpi | given) == jd.ClusterSpec(8, 5, None, "a:10")


def test_the_kubernetes_manifest_describes_a_job():
    service, job = yaml.safe_load_all((ROOT / "examples/deploy/kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    variables = {entry["name"]: entry.get("value", "1") for entry in pod["containers"][0]["env"]}
    spec = spec_from_environment(variables)
    assert spec.world_size == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert spec.coordinator_addr.startswith(f"{job['metadata']['name']}-0.{pod['subdomain']}:")


@pytest.mark.parametrize(
    ("settings", "measured", "nodes", "reason"),
    [
        ({}, {"utilization": 0.9}, 5, "utilization is 0.90"),
        ({}, {"utilization": 0.5}, 3, "utilization is 0.50"),
        ({}, {"utilization": 0.85}, 4, "0.6 to 0.85"),
        ({}, {}, 4, "not measured"),
        ({"max_nodes": 4}, {"utilization": 1}, 4, "limits"),
        ({"strategy": "throughput", "target_throughput": 150}, {"throughput": 100}, 6, "target"),
        ({"strategy": "throughput", "target_throughput": 40}, {"throughput": 100}, 2, "target"),
        (
            {"strategy": "Forecast"},
            {"utilization": 0.7, "recent": [(200, 0.5), (100, 0.6)]},
            5,
            "1.00",
        ),
        (
            {"strategy": "cost", "cost_per_node_hour": 0.1, "max_cost_per_hour": 0.3},
            {"utilization": 1},
            3,
            "pays for 3",
        ),
        ({"strategy": lambda workload: 2 * workload.nodes}, {}, 8, "function"),
    ],
)
def test_the_autoscalers_decisions(settings, measured, nodes, reason):
    scaler, workload = jd.AutoScaler(**settings), jd.Workload(nodes=4, **measured)
    decision = scaler.decide(workload, 300)
    assert decision.nodes == nodes and reason in decision.reason
    assert decision.action == ["down", "hold", "up"][np.sign(nodes - 4) + 1]
    assert scaler.decide(workload, 299).action == "hold"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_nodes": 9}, "min_nodes=9 is above max_nodes=8"),
        ({"scale_up_threshold": 85}, "scale_up_threshold=85"),
        ({"scale_down_threshold": 0.9}, "is above scale_up_threshold"),
        ({"strategy": "throughput"}, "target_throughput"),
        ({"max_cost_per_hour": 3}, "max_cost_per_hour"),
        ({"strategy": "fast"}, "strategy='fast'"),
    ],
)
def test_bad_scaling_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        jd.AutoScaler(**settings)


def test_each_process_gets_its_own_gpus_and_too_few_are_refused(tmp_path):
    (script := tmp_path / "a.py").write_text("import os; exit(os.environ['CUDA_VISIBLE_DEVICES'])")
    gpus = {"CUDA_VISIBLE_DEVICES": "7,5,3,1", "JAX_PLATFORMS": ""}
    options = [*LAUNCH, "--devices", 2, "--max-restarts", 0]
    errors = finish([*options, "-n", 2, script], **gpus)[2]
    assert "[0] 7,5\n" in errors and "[1] 3,1\n" in errors
    status, _, errors = finish([*options, "-n", 3, script], **gpus)
    assert status == 2 and "more GPUs than" in errors


OWN_GPU = """
import os, jax, jaxdist as jd
rank, address = int(os.environ["RANK"]), "127.0.0.1:" + os.environ["JAXDIST_PORT"]
jd.initialize(jd.ClusterSpec(2, rank, [3, None][rank], address))
print(jax.config.values["jax_cuda_visible_devices"])
"""


def test_a_local_rank_limits_a_process_to_that_gpu():
    with started(2, "-c", OWN_GPU) as processes:
        outputs = [process.communicate(timeout=120) for process in processes]
    assert [output.strip() for output, _ in outputs] == ["3", "all"], outputs
