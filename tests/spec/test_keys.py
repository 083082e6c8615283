"""Tests that each Konduktor or SkyPilot key is honoured, gets one warning, or is refused with a remedy."""

import pytest

BASE = "run: echo hi\nresources:\n  image_id: busybox:1.37\n"
POD = "config:\n  kubernetes:\n    pod_config:\n      spec:\n        "
IN_POD = "config.kubernetes.pod_config.spec"
JOBSET = "config:\n  kubernetes:\n    jobset_config:\n      spec:\n        "
IN_JOBSET = "config.kubernetes.jobset_config.spec"


@pytest.mark.parametrize(
    ("addition", "warning"),
    [
        ("  cloud: aws", "4: resources.cloud is ignored: the connection decides where the job runs."),
        ("  infra: aws/us-east-1", "4: resources.infra is ignored: the connection decides"),
        ("  region: [a, b]", "4: resources.region is ignored: the connection decides"),
        ("  zone: a", "4: resources.zone is ignored: the connection decides"),
        (
            "  disk_size: 512",
            "4: resources.disk_size is ignored: a pod uses its node's disk. To reserve some of that, "
            "set ephemeral_storage.",
        ),
        ("  disk_tier: best", "4: resources.disk_tier is ignored"),
        ("  local_disk: nvme:1000+", "4: resources.local_disk is ignored"),
        ("  max_hourly_cost: 9", "4: resources.max_hourly_cost is ignored"),
        ("  priority: 100", "4: resources.priority is ignored: Kubernetes knows priorities by name."),
        ("  network_tier: best", "4: resources.network_tier is ignored: a fast network needs its device"),
        ("  job_recovery: FAILOVER", "4: resources.job_recovery.strategy is ignored"),
        ("  autostop: 10m", "4: resources.autostop is ignored"),
        ("  autostop: {idle_minutes: 5, down: true}", "4: resources.autostop is ignored"),
        ("  any_of:\n  - infra: k8s\n  - infra: aws", "6: resources.infra is ignored"),
        (POD + "containers: [{name: main, image: b}]", f"8: {IN_POD}.containers[0] is a sidecar. If it is"),
        ("inputs: {a: 1}", "4: inputs is ignored"),
        ("outputs: {a: 1}", "4: outputs is ignored"),
        ("event_callback: echo", "4: event_callback is ignored: use the operator's on_success_callback"),
        ("config:\n  gcp: {enable_gvnic: true}", "5: config.gcp is ignored"),
        (
            "config: {kubernetes: {remote_identity: SERVICE_ACCOUNT}}",
            "4: config.kubernetes.remote_identity is ignored",
        ),
        (JOBSET + "ttlSecondsAfterFinished: 0", f"8: {IN_JOBSET}.ttlSecondsAfterFinished is ignored"),
        (JOBSET + "gangPolicy: {size: 2}", f"8: {IN_JOBSET}.gangPolicy is not a field of JobSet 0.12."),
        (POD + "containers: [{name: mine}]", f"8: {IN_POD}.containers[0] has no image, so mine is taken for"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_key_that_has_no_meaning_here_gets_one_warning(loaded, addition, warning):
    [found] = loaded(BASE + addition + "\n").warnings
    assert found.startswith(f"task.yaml:{warning}")


def test_a_key_that_asks_for_nothing_gets_no_warning(loaded):
    quiet = """  cloud: Kubernetes
  infra: k8s
  use_spot: false
  network_tier: standard
  job_recovery: none
  autostop: 30d
api_server_access: false
file_mounts: {}
secrets: []
"""
    assert loaded(BASE + quiet).warnings == []


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("  instance_type: p3.8xlarge", "4: resources.instance_type names a virtual machine. Give its cpus"),
        ("  accelerator_args: {tpu_vm: true}", "4: resources.accelerator_args is for a TPU virtual machine."),
        ("  accelerators: 80GB+", '4: resources.accelerators is "80GB+", a size of memory.'),
        ("  accelerators: 8", '4: resources.accelerators is "8". Give a name and a count'),
        ("  accelerators: []", "4: resources.accelerators names none. Give a name and a count"),
        ("  accelerators: tpu-v2-8", '4: resources.accelerators is "tpu-v2-8", which is not a TPU that'),
        ("  accelerators: tpu-v6e-16", "4: resources.accelerators asks for 16 chips, which is not one host."),
        ("  ordered: {cpus: 1}", "4: resources.ordered must be a list"),
        ("  ordered:\n  - cpus: 1\n  - H100", "6: resources.ordered[1] must be a map"),
        ("  ordered:\n  - cpus: 1\n  - memory: lots", '6: resources.memory is "lots"'),
        ("  ordered:\n  - any_of: [{cpus: 1}]", "5: resources.ordered[0].any_of is a list inside an entry"),
        ("  any_of:\n  - cpus: 1\n  - ports: 80", "6: resources.ports differs between the entries"),
        ("  any_of:\n  - cpus: 1\n  - connection: a b", '6: resources.connection is "a b"'),
        ("  job_config: {fallback_seconds: 0}", "4: resources.job_config.fallback_seconds"),
        ("  ordered:\n  - acelerators: L4", '5: resources.acelerators is not a known key. Did you mean "acc'),
        ("  any_of: [{acelerators: L4}, {acelerators: T4}]", "4: resources.acelerators is not a known key."),
        ("envs:\n  A:\n    B: 1", "5: envs.A must be text. Check its indent, or quote it."),
        ("apiVersion: jobset.x-k8s.io/v1alpha2", "1: kind is required in a manifest."),
        ("volumes: {/a: x, /a/: y}", "4: volumes has one path twice."),
        (
            POD + "volumes: [{name: konduktor-job, $patch: delete}]",
            f"8: {IN_POD}.volumes[0].$patch would remove",
        ),
        ("  disk_sise: 1", '4: resources.disk_sise is not a known key. Did you mean "disk_size"?'),
        ("  autostop: {hook: git push}", "4: resources.autostop.hook would never run"),
        ("  autostop: soon", '4: resources.autostop.idle_minutes is "soon". Give minutes'),
        (
            "  job_recovery: {recover_on_exit_codes: [213]}",
            "4: resources.job_recovery.recover_on_exit_codes has 213",
        ),
        ("  ports: 1-9999", "4: resources.ports names more ports than the limit of 1,000."),
        ("  ephemeral_storage: 4x", '4: resources.ephemeral_storage is "4x". Give GiB'),
        ("max_restarts: 1", "4: max_restarts is in the wrong place. It belongs under resources.job_config."),
        ("pod_config: {}", "4: pod_config is in the wrong place. It belongs under config.kubernetes."),
        ("managed_secrets: [TOKEN]", "4: managed_secrets are kept by a SkyPilot server. Use secrets"),
        ("pool: {workers: 1}", "4: pool describes SkyPilot's standing workers"),
        ("api_server_access: true", "4: api_server_access needs a SkyPilot server"),
        ("volumes:\n  ~/data: a", "5: volumes.~/data is not a path to mount at."),
        ("volumes:\n  /konduktor/job: a", "5: volumes./konduktor/job is where the pod keeps its own files."),
        ("volumes:\n  /data:", "5: volumes./data needs either the name of a PersistentVolumeClaim"),
        (
            "volumes:\n  /data: {name: a, subpath: b}",
            '5: volumes./data.subpath is not a known key. Did you mean "sub_path"?',
        ),
        ("config: {kubernetes: {provision_timeout: 0}}", '4: config.kubernetes.provision_timeout is "0".'),
        (
            "config: {kubernetes: {custom_metadata: {name: a}}}",
            "4: config.kubernetes.custom_metadata.name is not a known field.",
        ),
        (
            "config: {kubernetes: {custom_metadata: {labels: {a: b c}}}}",
            '4: config.kubernetes.custom_metadata.labels.a is "b c".',
        ),
        (
            POD + "nodeSelecter: {a: b}",
            f'8: {IN_POD}.nodeSelecter is not a known field. Did you mean "nodeSelector"?',
        ),
        (
            POD + "host_network: true",
            f'8: {IN_POD}.host_network is not a known field. Did you mean "hostNetwork"?',
        ),
        (POD + "hostNetwork: maybe", f'8: {IN_POD}.hostNetwork is "maybe". Give true or false.'),
        (
            POD + "volumeMounts: []",
            f"8: {IN_POD}.volumeMounts is in the wrong place. It belongs under containers.",
        ),
        (POD + "zzz: 1", f"8: {IN_POD}.zzz is not a field of a PodSpec. If the cluster is newer"),
        (POD + "tolerations: {key: a}", f"8: {IN_POD}.tolerations must be a list."),
        (
            POD + "restartPolicy: OnFailure",
            f"8: {IN_POD}.restartPolicy would restart one rank without the others.",
        ),
        (
            POD + "containers:\n        - env:\n          - name: A\n            valeu: b",
            f'11: {IN_POD}.containers[0].env[0].valeu is not a known field. Did you mean "value"?',
        ),
        (
            POD + "containers: [{resources: {limits: {memory: 16GB}}}]",
            f'8: {IN_POD}.containers[0].resources.limits.memory is "16GB".',
        ),
        (POD + "containers: [{command: [a]}]", f"8: {IN_POD}.containers[0].command would replace the script"),
        (
            POD + "containers: [{env: [{name: _KONDUKTOR_RANK}]}]",
            f"8: {IN_POD}.containers[0].env[0].name starts with a prefix",
        ),
        (POD + "containers: [{}, {name: side}]", f"8: {IN_POD}.containers[1].image is required."),
        (POD + "initContainers: [{image: a}]", f"8: {IN_POD}.initContainers[0].name is required."),
        (POD + "volumes: [{emptyDir: {}}]", f"8: {IN_POD}.volumes[0].name is required."),
        (
            JOBSET + "network: {subdomain: a}",
            f"8: {IN_JOBSET}.network.subdomain would be shared by every run",
        ),
        (
            JOBSET + "replicatedJobs: [{name: driver}]",
            f"8: {IN_JOBSET}.replicatedJobs[0].name must be workers.",
        ),
        (
            JOBSET + "replicatedJobs: [{replicas: 2}]",
            f"8: {IN_JOBSET}.replicatedJobs[0].replicas cannot be set here. Use num_nodes.",
        ),
    ],
    ids=lambda text: text[-30:],
)
def test_a_key_that_cannot_be_honoured_is_refused_with_its_line_and_a_remedy(error, addition, message):
    [found] = error(BASE + addition + "\n").splitlines()
    assert found.startswith(f"task.yaml:{message}")


@pytest.mark.parametrize(
    "image",
    [
        "ami-062ddd90fb6f8267a",
        "skypilot:gpu-ubuntu-2204",
        "projects/a/global/images/b",
        "a:b:c:1.0",
        "{r: ami-062ddd90}",
    ],
)
def test_the_image_of_a_virtual_machine_is_refused(error, image):
    assert "the image of a virtual machine. Give a container" in error(
        f"run: a\nresources:\n  image_id: {image}\n"
    )


@pytest.mark.parametrize(
    ("written", "names", "count", "resource"),
    [
        ("accelerators: h100", ["H100"], 1, "nvidia.com/gpu"),
        ("accelerators: {A100-80GB: 8}", ["A100-80GB"], 8, "nvidia.com/gpu"),
        ("accelerators: ['L4:2', 'a10g:2']", ["L4", "A10G"], 2, "nvidia.com/gpu"),
        ("accelerators: {'L4:2', 'T4:2'}", ["L4", "T4"], 2, "nvidia.com/gpu"),
        ("accelerators: [{L4: 2}, T4:2.0]", ["L4", "T4"], 2, "nvidia.com/gpu"),
        (
            "ordered: [{accelerators: L4, cpus: 1}, {accelerators: [T4, L4], cpus: 1}]",
            ["L4", "T4"],
            1,
            "nvidia.com/gpu",
        ),
        ("accelerators: RTX 4090:2", ["RTX-4090"], 2, "nvidia.com/gpu"),
        ("accelerators: mi355x:8", ["MI355X"], 8, "amd.com/gpu"),
        ("accelerators: tpu-v5e-4", ["TPU-V5-LITE-PODSLICE"], 4, "google.com/tpu"),
        ("accelerators: tpu-v6e-slice:8", ["TPU-V6E-SLICE"], 8, "google.com/tpu"),
        ("accelerators: tpu-v5p-8", ["TPU-V5P-SLICE"], 4, "google.com/tpu"),
        ("accelerators: Trainium:16", ["TRAINIUM"], 16, "aws.amazon.com/neuron"),
    ],
)
def test_accelerators_are_read_in_every_form(loaded, written, names, count, resource):
    first = loaded(f"{BASE}  {written}\n")
    found = [entry.task.resources.accelerators for entry in first.entries or [first]]
    assert [(each.name, each.count, each.resource) for each in found] == [
        (name, count, resource) for name in names
    ]
