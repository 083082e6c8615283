"""Tests `make demo`, on the sandbox and on the cluster of a given context."""

import os
import re
import subprocess

import pytest
import yaml

from sandbox.layout import PROJECT

pytestmark = pytest.mark.slow


def demo(*arguments, **env):
    done = subprocess.run(
        ["make", "demo", *arguments], cwd=PROJECT, env=os.environ | env, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def assert_trained(code, output):
    assert code == 0, output
    assert "[rank 1] Process 1 of 2 has 674 of 1347 images." in output
    assert "[rank 0] Epoch 20: loss" in output
    assert float(re.search(r"The model reads ([\d.]+)% of the held-out digits correctly", output)[1]) > 90


@pytest.mark.usefixtures("sandbox")
def test_the_demo_trains_on_two_nodes_and_prints_the_accuracy():
    code, output = demo()
    assert_trained(code, output)
    assert sorted(re.findall(r"\] Rank \d runs on the node (\S+)\.", output)) == ["node-1", "sandbox"]


def test_with_a_context_the_demo_uses_that_cluster_and_its_namespace(kube, tmp_path):
    config = kube.config()
    config["contexts"] = [
        {"name": "mine", "context": config["contexts"][0]["context"] | {"namespace": kube.namespace}}
    ]
    del config["current-context"]
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    code, output = demo("CONTEXT=mine", KUBECONFIG=str(tmp_path / "config"))
    assert_trained(code, output)
    assert f"Created JobSet {kube.namespace}/digits-" in output
    kube.wait_until_empty()
