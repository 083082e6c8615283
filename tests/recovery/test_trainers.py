"""Tests the examples that use Lightning, the Hugging Face Trainer and torch.distributed.checkpoint."""

import re
import shutil
import subprocess

import pytest

from airflow_provider_konduktor import JobFailed
from sandbox import airflow_home, images, models
from sandbox.layout import PROJECT
from tests.support.examples import dags_test
from tests.support.several_nodes import IMAGES, several_nodes
from tests.support.training import live_pods, node_of, on_whole_nodes

# Each attempt imports a framework on two nodes, beside the other tests.
TIMEOUT = 900
pytestmark = [pytest.mark.slow, pytest.mark.timeout(TIMEOUT)]
EXAMPLES = PROJECT / "example_dags/trainers"

# The examples save every 10 steps. Python imports this as each process starts, and it makes the first three
# attempts meet their fault 15 steps after they began, so that nothing depends on the machine's speed.
FAULTS = """
import itertools, os, sys, time

def after_step(*_, steps=itertools.count(1)):
    attempt = int(os.environ["RESTART_ATTEMPT"])
    if attempt > 2 or next(steps) != 15:
        return
    if attempt == 1 and os.environ["NODE_RANK"] == "1":
        raise ValueError("bad shard 17")
    if attempt != 1:
        print(f"\\nattempt {attempt} waits")
        while not os.path.exists("/konduktor/state/checkpoint/stopped"):
            time.sleep(0.1)

if sys.orig_argv[-1] == "train.py" and not any("torchrun" in word for word in sys.orig_argv):
    from torch.optim.optimizer import register_optimizer_step_post_hook
    register_optimizer_step_post_hook(after_step)
"""


@pytest.fixture(scope="module")
def cluster(sandbox, tmp_path_factory):
    with several_nodes(tmp_path_factory.mktemp("nodes"), tags=(*IMAGES, images.TRAINERS)) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _allow_local_files(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__KONDUKTOR__ALLOWED_PATHS", str(tmp_path))


@pytest.fixture
def pretrained(s3):
    """Put the pretrained model in the bucket, as if an earlier run had left it there."""
    for file in models.encoder().iterdir():
        s3.put(f"pretrained/model/{file.name}", file.read_bytes())
    return f"{s3.url}/pretrained"


@pytest.fixture
def tasks(tmp_path):
    """Return a copy of the examples' task files, whose image already has what `setup` installs."""
    folder = shutil.copytree(EXAMPLES, tmp_path / "dags") / "tasks"
    for file in folder.glob("*.yaml"):
        file.write_text(file.read_text().replace(images.PYTORCH, images.TRAINERS))
    return folder


def run_with_faults(cluster, kube, launch, file, **keys):
    """Run a task file through an eviction, a crash and a node's death. Return the task and its summary."""
    (file.with_suffix("") / "faults").mkdir()
    (file.with_suffix("") / "faults/sitecustomize.py").write_text(FAULTS)
    overrides = {
        "config": on_whole_nodes("")["config"],
        "resources": {"job_config": {"checkpoint_seconds": 2}},
    }
    envs = {"PYTHONPATH": "/konduktor/workdir/faults", "OMP_NUM_THREADS": 1}
    task = launch(
        file.read_text(), overrides=overrides | {"workdir": str(file.with_suffix(""))} | keys, envs=envs
    )
    task.timeout = TIMEOUT
    task.begin(until="attempt 0 waits")
    kube.evict(max(pod["metadata"]["name"] for pod in live_pods(kube)))
    task.wait_for("attempt 2 waits")
    saved = re.compile(rf"saved a checkpoint: \S*{starts(task)[-1] + 10}\b")
    task.wait_until(lambda: saved.search("\n".join(task.log)), "the last step's save")
    cluster[node_of(kube, 0)].cut_power()
    job = task.result()
    assert (job["restarts"], job["result"]["step"]) == (3, 60)
    assert task.lines("Attempt 2 failed: ValueError: bad shard 17. Rank 1 on node")
    return task, job


def starts(task):
    return [
        int(step) for step in re.findall(r"(?m)^\[rank 0\] .*Starting at step (\d+)", "\n".join(task.log))
    ]


def test_lightning_resumes(cluster, kube, launch, s3, tasks):
    task, job = run_with_faults(cluster, kube, launch, tasks / "lightning.yaml")
    assert starts(task) == [0, 10, 20, 30]
    names = s3.names(job["checkpoint_uri"].removeprefix(f"{s3.url}/"))
    assert "last.ckpt" in names
    assert sum("tfevents" in name for name in names) == 4


def test_the_hugging_face_trainer_resumes(cluster, kube, launch, s3, tasks, pretrained):
    file = tasks / "hugging_face.yaml"
    file.write_text(file.read_text().replace('var.value.get("sentiment_checkpoint", "")', repr(pretrained)))
    task, job = run_with_faults(cluster, kube, launch, file)
    assert starts(task) == [0, 10, 20, 30]
    assert job["result"]["accuracy"] > 0.9
    names = s3.names(job["checkpoint_uri"].removeprefix(f"{s3.url}/"))
    assert [name for name in names if "rng_state_1" in name] == [
        "checkpoint-50/rng_state_1.pth",
        "checkpoint-60/rng_state_1.pth",
    ]


def test_sharded_pytorch_resumes_and_ends_as_an_undisturbed_run_does(cluster, kube, launch, tasks):
    file = tasks / "sharded.yaml"
    task, job = run_with_faults(cluster, kube, launch, file)
    # The ranks may take one more step before they have agreed to stop.
    _, after_sigterm, after_crash, after_power_cut = starts(task)
    assert 15 <= after_sigterm < 20
    assert after_crash in (20, 30)
    assert after_power_cut == after_crash + 10
    assert not task.lines("after SIGTERM (job_config.grace_seconds), so it is killed")
    undisturbed = launch(file.read_text(), overrides={"workdir": str(tasks / "sharded")}).begin().result()
    assert job["result"] == undisturbed["result"]


def test_the_weekly_dag_starts_from_the_last_runs_model(kube, account, s3, tasks, pretrained, tmp_path):
    cluster = {"kube_config_path": str(account.kubeconfig), "namespace": kube.namespace}
    variables = airflow_home.variables(tmp_path / "home", tasks.parent, cluster)
    variables |= airflow_home.with_a_bucket(s3.buckets, cluster)
    airflow_home.migrate(variables)
    set_variable = [airflow_home.BIN / "airflow", "variables", "set", "sentiment_checkpoint", pretrained]
    subprocess.run(set_variable, env=airflow_home.environment(variables), check=True)
    accuracies = []
    for date in ("2026-01-04", "2026-01-11"):
        log = dags_test(variables, "fine_tune_weekly", date)
        assert "Starting at step 0." in log
        accuracies.append(float(re.search(r"Before training, the accuracy is ([\d.]+\d)", log)[1]))
    assert accuracies[0] < 0.8
    assert accuracies[1] > 0.9


def torchrun(script, **keys):
    keys = {"envs": {"SCRIPT": script}, "image_id": images.TRAINERS} | keys
    return on_whole_nodes('echo "$SCRIPT" > t.py; torchrun --nproc-per-node=2 t.py', **keys)


CRASH = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 3:
    raise ValueError("bad " + "shard 17")
while True:
    dist.all_reduce(torch.zeros(1))
"""


def test_the_error_leads_with_the_exception_of_the_process_that_failed_first(kube, launch):
    task = launch(torchrun(CRASH, num_nodes=2)).begin()
    with pytest.raises(JobFailed) as caught:
        task.result()
    assert re.match(r"\S+ failed: ValueError: bad shard 17\. Rank 1 on node", caught.value.summary)
    assert caught.value.last_lines[-1] == "[rank3]: ValueError: bad shard 17"


# Only one of the two workers handles SIGTERM, as in a trainer whose rank 0 alone saves.
SLOW_SAVE = """
import os, signal, sys, time
path = os.environ["KONDUKTOR_CHECKPOINT_DIR"] + "/model.pt"
if os.environ["RESTART_ATTEMPT"] != "0":
    sys.exit(print("restored", open(path).read()))

def save(*_):
    with open(path, "w") as file:
        time.sleep(35)  # torchrun kills its workers 30 s after its own SIGTERM.
        file.write("whole")
    sys.exit(0)

if os.environ["LOCAL_RANK"] == "0":
    signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(999)
"""


def test_a_save_after_sigterm_may_take_longer_than_torchrun_would_allow(kube, launch):
    task = launch(torchrun(SLOW_SAVE)).begin()
    task.wait_until(lambda: "".join(task.lines("ready")).count("ready") == 2, "both workers")
    kube.evict(live_pods(kube)[0]["metadata"]["name"])
    assert task.result()["restarts"] == 1
    assert task.lines("restored whole")


# These are the lines with which many scripts decide whether a launcher has started them.
ALONE = """
import os, torch.distributed as dist
if int(os.environ.get("RANK", -1)) != -1:
    dist.init_process_group("gloo")
    print("process", dist.get_rank(), int(os.environ["LOCAL_RANK"]), "of", dist.get_world_size())
"""


@pytest.mark.parametrize("size", [1, 2])
def test_a_script_that_tests_rank_runs_without_a_launcher(kube, launch, tmp_path, size):
    (tmp_path / "train.py").write_text(ALONE)
    setup = "echo 'print(\"in setup\")' > s.py; torchrun s.py"
    spec = on_whole_nodes(
        "python train.py", setup=setup, workdir=str(tmp_path), image_id=images.TRAINERS, num_nodes=size
    )
    task = launch(spec).begin()
    task.result()
    assert task.lines(f"process 0 0 of {size}")
