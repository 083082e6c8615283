"""Simulates the activity of other users in a namespace."""

NOISE = [("Normal", "Pulled"), *(("Warning", each) for each in ("BackOff", "Unhealthy", "FailedScheduling"))]


def make_noise(kube, name):
    """Create a pod that belongs to no JobSet, and the Events that such pods most often cause."""
    spec = {"schedulerName": "nobody", "containers": [{"name": "main", "image": "busybox:1.37"}]}
    kube.request("POST", "pods", body={"metadata": {"name": name}, "spec": spec})
    about = {"involvedObject": {"kind": "Pod", "name": name, "namespace": kube.namespace}}
    for kind, reason in NOISE:
        event = {"metadata": {"name": f"{name}.{reason.lower()}"}, "type": kind, "reason": reason}
        kube.request("POST", "events", body=event | about)
