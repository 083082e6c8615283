"""Tests real Ray, DeepSpeed, Accelerate, JAX and conda, on two nodes."""

import shutil

import pytest
import yaml

from sandbox import images
from sandbox.layout import PROJECT
from tests.support.jobs import Job, pod_config
from tests.support.several_nodes import several_nodes

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
APART = pod_config(
    affinity={
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"labelSelector": {}, "topologyKey": "kubernetes.io/hostname"}
            ]
        }
    }
)
# Each rank has other data, so the weights agree only if the gradients were averaged.
TRAIN = """
import json, os, torch, torch.distributed as dist
torch.manual_seed(0)
model = torch.nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
{prepare}
for _ in range(40):
    loss = (model(torch.ones(1, 1)) - 2 - 2 * dist.get_rank()).pow(2).mean()
    {step}
found = [None] * dist.get_world_size()
dist.all_gather_object(found, [os.environ["KONDUKTOR_NODENAME"], round(next(model.parameters()).item(), 2)])
if dist.get_rank() == 0:
    open(os.environ["KONDUKTOR_OUTPUT_DIR"] + "/result.json", "w").write(json.dumps(sorted(found)))
dist.destroy_process_group()
"""
TRAINED = [["node-1", 3.0], ["node-2", 3.0]]


@pytest.fixture(scope="module")
def cluster(sandbox, tmp_path_factory):
    tags = (images.PAUSE, "busybox:1.37-musl", images.LAUNCHERS)
    with several_nodes(tmp_path_factory.mktemp("nodes"), 2, tags, node_grace=None) as cluster:
        yield cluster


@pytest.fixture
def kube(cluster):
    with cluster.kube.fresh_namespace() as kube:
        yield kube


@pytest.fixture
def result_of(hook, kube, tmp_path):
    def result_of(run, script="", **keys):
        (tmp_path / "train.py").write_text(script)
        spec = {"run": run, "num_nodes": 2, "workdir": str(tmp_path), **APART}
        ref = hook.launch(spec | {"resources": {"image_id": images.LAUNCHERS}} | keys)
        return hook.wait(ref.name, timeout=600, log_ranks="all").result

    return result_of


@pytest.mark.parametrize("start", ["template", "by hand"])
def test_the_ray_example_runs_tasks_on_a_rank_whose_script_has_ended(hook, kube, tmp_path, start):
    folder = shutil.copytree(PROJECT / "example_dags/trainers/tasks", tmp_path / "tasks")
    changes = {"resources": {"image_id": images.LAUNCHERS}, **APART}
    if start == "by hand":
        changes["run"] = """
            head=$(echo "$SKYPILOT_NODE_IPS" | head -n1)
            if [ "$SKYPILOT_NODE_RANK" = 0 ]; then
              ray start --head --disable-usage-stats --port 6379
              until [ "$(ray status | grep -c ' node_')" = 2 ]; do sleep 1; done
              python fit.py
            else
              until ray health-check --address "$head:6379"; do sleep 1; done
              ray start --address "$head:6379" --disable-usage-stats
            fi
        """
    job = Job(hook, kube, hook.launch(folder / "ray.yaml", overrides=changes))
    result = hook.wait(job.name, timeout=600, log_ranks="all").result
    assert result == {"slope": pytest.approx(3, abs=0.01), "nodes": ["node-1", "node-2"]}
    assert any(line.endswith("so this rank waits until rank 0 ends") for line in job.log(1))


def test_deepspeed_starts_the_other_rank_over_ssh(result_of):
    prepare = """
import deepspeed
# On the CPU, DeepSpeed compiles an extension for ranks that share a node, and the image has no compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 2})
"""
    script = TRAIN.format(prepare=prepare, step="model.backward(loss); model.step()")
    run = """
        if [ "$SKYPILOT_NODE_RANK" = 0 ]; then
          for ip in $SKYPILOT_NODE_IPS; do echo "$ip slots=1"; done > /tmp/hostfile
          deepspeed --hostfile /tmp/hostfile train.py
        fi
    """
    assert result_of(run, script) == TRAINED


def test_accelerate_trains_one_model_with_no_launcher(result_of):
    prepare = """
import accelerate
accelerator = accelerate.Accelerator(cpu=True)
model, optimizer = accelerator.prepare(model, optimizer)
"""
    step = "accelerator.backward(loss); optimizer.step(); optimizer.zero_grad()"
    assert result_of("python train.py", TRAIN.format(prepare=prepare, step=step)) == TRAINED


def test_jax_forms_a_cluster_with_the_documented_call(result_of):
    guide = (PROJECT / "docs/guides/launchers.md").read_text()
    call = next(block for block in guide.split("```") if block.startswith("python\n") and "jax" in block)
    script = f"""{call.removeprefix("python")}
from jax.experimental import multihost_utils
found = multihost_utils.process_allgather(jax.numpy.array(10 + jax.process_index())).tolist()
if jax.process_index() == 0:
    open(os.environ["KONDUKTOR_OUTPUT_DIR"] + "/result.json", "w").write(str(found))
"""
    assert result_of("python train.py", script) == [10, 11]


def test_conda_activates_an_environment_that_setup_made_in_run_and_in_its_scripts(result_of):
    spec = yaml.safe_load("""
        setup: |
          conda activate mine
          if [ $? -ne 0 ]; then conda create --offline -y -q -n mine; fi
          conda activate mine
          mkdir -p $CONDA_PREFIX/bin
          printf '#!/bin/sh\\necho mine\\n' > $CONDA_PREFIX/bin/python; chmod +x $CONDA_PREFIX/bin/python
          echo 'conda activate mine; python' > child.sh
        run: |
          set -eu
          child=$(bash child.sh)
          conda activate mine
          echo "[\\"$child\\", \\"$(python)\\"]" > $KONDUKTOR_OUTPUT_DIR/result.json
    """)
    assert result_of(**spec, num_nodes=1) == ["mine", "mine"]


def test_the_workers_of_a_ray_that_python_starts_get_one_thread_each(result_of):
    script = """
import os, ray
ray.init(num_cpus=1, include_dashboard=False, object_store_memory=10**8)
threads = ray.get(ray.remote(lambda: os.environ["OMP_NUM_THREADS"]).remote())
open(os.environ["KONDUKTOR_OUTPUT_DIR"] + "/result.json", "w").write(threads)
"""
    six_cpus = pod_config(containers=[{"resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": 6}}}])
    assert result_of("python train.py", script, num_nodes=1, **six_cpus) == 1


def test_libraries_use_the_pods_cpus_and_not_the_nodes(result_of):
    script = """
import json, os, joblib, numpy, threadpoolctl, torch
blas = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
found = [os.cpu_count() > 1, torch.get_num_threads(), joblib.cpu_count(), *blas]
open(os.environ["KONDUKTOR_OUTPUT_DIR"] + "/result.json", "w").write(json.dumps(found))
"""
    resources = {"image_id": images.LAUNCHERS, "cpus": "0.5+"}
    assert result_of("python train.py", script, num_nodes=1, resources=resources) == [True, 1, 1, 1]
