"""Provides jobs that take a whole node for each rank, and runs the launch operator on them in a thread."""

from airflow_provider_konduktor import KonduktorLaunchOperator
from sandbox.waiting import wait_until
from tests.support.jobs import pod_config, task
from tests.support.servers import Task

WHOLE_NODE = {"resources": {"limits": {"nvidia.com/gpu": "8"}}}
# After a peer is lost, a rank hangs, as with NCCL, or crashes, as Gloo does on a reset connection.
HANG = "sleep 9999"
CRASH = """
    while :; do for ip in $SKYPILOT_NODE_IPS; do ping -q -c 2 -i 0.3 -W 1 $ip >/dev/null || exit 1; done; done
"""
REPORT = 'echo "{\\"attempt\\": $RESTART_ATTEMPT, \\"step\\": $step}" > $KONDUKTOR_OUTPUT_DIR/result.json'


def on_whole_nodes(run, volumes_of_pod=(), mounts=(), **keys):
    container = {"name": "konduktor-container", **WHOLE_NODE, "volumeMounts": list(mounts)}
    return task(run, **pod_config(containers=[container], volumes=list(volumes_of_pod)), **keys)


def training(until_attempt=1, then=HANG, job_config=(), **keys):
    """Return a job that saves one more step in each attempt, and finishes only in `until_attempt`."""
    run = f"""
        step=$(cat $KONDUKTOR_CHECKPOINT_DIR/step 2>/dev/null || echo 0)
        echo "attempt $RESTART_ATTEMPT starts at step $step"
        if [ $RESTART_ATTEMPT -ge {until_attempt} ]; then [ $RANK != 0 ] || {REPORT}; exit 0; fi
        [ $RANK != 0 ] || echo $((step + 1)) > $KONDUKTOR_CHECKPOINT_DIR/step
        {then}
    """
    return on_whole_nodes(
        run, job_config={"checkpoint_seconds": 1, **dict(job_config)}, **{"num_nodes": 2} | keys
    )


def without_checkpoints(then=HANG, until_attempt=1, **keys):
    run = f"""
        echo "attempt $RESTART_ATTEMPT runs"; step=0
        if [ $RESTART_ATTEMPT -ge {until_attempt} ]; then [ $RANK != 0 ] || {REPORT}; exit 0; fi
        {then}
    """
    return on_whole_nodes(run, **{"num_nodes": 2} | keys)


def live_pods(kube):
    pods = (pod for pod in kube.get("pods") if "deletionTimestamp" not in pod["metadata"])
    return [pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]


def node_of(kube, rank, group="workers"):
    """Return the node on which that rank is running."""

    def find():
        for pod in live_pods(kube):
            labels = pod["metadata"]["labels"]
            own = (
                labels["jobset.sigs.k8s.io/replicatedjob-name"],
                labels["batch.kubernetes.io/job-completion-index"],
            )
            if own == (group, str(rank)) and pod["status"]["phase"] == "Running":
                return pod["spec"]["nodeName"]
        return None

    return wait_until(find, f"rank {rank} to run")


class Launch(Task):
    """One task instance of `KonduktorLaunchOperator`, with no deferral."""

    kind = KonduktorLaunchOperator
    timeout = 240

    def begin(self, until=None):
        """Start a try in the background, and wait until its log has a line that contains `until`."""
        self.future = self.start()
        if until:
            self.wait_for(until)
        return self

    def lines(self, part):
        return [line for line in self.log if part in line]

    def wait_for(self, part, count=1):
        return self.wait_until(lambda: self.lines(part)[count - 1 :], repr(part))[0]

    def wait_until(self, condition, what):
        def found():
            has_ended = self.future.done()
            value = condition()
            assert value or not has_ended, self.future.result()
            return value

        return self._with_log(lambda: wait_until(found, what, self.timeout))

    def result(self):
        return self._with_log(lambda: self.future.result(self.timeout))

    def _with_log(self, wait):
        try:
            return wait()
        except Exception as error:
            error.add_note("\n".join(self.log))
            raise
