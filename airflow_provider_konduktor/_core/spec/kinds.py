"""Which kind of spec a file's documents make, and whether that suits whoever reads it."""

from airflow_provider_konduktor._core.spec.deployment import DEPLOYMENT, HPA, KINDS
from airflow_provider_konduktor._core.spec.problems import located
from airflow_provider_konduktor._core.spec.tree import Node, dig
from airflow_provider_konduktor.exceptions import SpecError

JOBSET = "JobSet"


def kind_of(tree: Node) -> str | None:
    """None for a task file."""
    node = dig(tree.value, "kind")
    return None if node is None else str(node.plain())


def main_document(documents: list[Node]) -> tuple[Node, list[Node]]:
    """It, and those that come with a Deployment."""
    if deployment := next((each for each in documents if kind_of(each) == DEPLOYMENT), None):
        companions = [each for each in documents if each is not deployment]
        for each in companions:
            if kind_of(each) not in KINDS.keys() - {DEPLOYMENT}:
                raise SpecError(
                    f"{each.place}: a spec holds one Deployment, and beside it only a Service or a {HPA}. "
                    "Create any other object beforehand."
                )
        return deployment, companions
    tree, *others = documents
    manifests = [each for each in documents if kind_of(each)]
    if manifests and JOBSET not in map(kind_of, manifests):
        # A Service may be right, so the one that was meant to be a Deployment is named first.
        odd = min(manifests, key=lambda each: kind_of(each) in KINDS)
        remedy = "A spec is a task file, which has no kind, or a manifest with kind: JobSet or Deployment."
        raise SpecError(located(odd, ("kind",), f'is "{kind_of(odd)}". {remedy}'))
    if others and manifests:
        raise SpecError(
            f"{others[0].place}: a second YAML document, and a spec holds one JobSet. Create any other "
            "object beforehand, or chain several JobSets with konduktor_pipeline()."
        )
    if others:
        raise SpecError(
            f"{others[0].place}: a second YAML document. To run each in turn as a task of its own, pass the "
            "file to konduktor_pipeline()."
        )
    if not isinstance(tree.value, dict):
        raise SpecError(f"{tree.place}: a task file is a map of keys, such as run: and resources:.")
    if "apiVersion" in tree.value and not manifests:
        raise SpecError(
            located(tree, ("kind",), "is required in a manifest. Add kind: JobSet or Deployment.")
        )
    return tree, []


def server_key(tree: Node) -> str | None:
    """The key that makes it a server, if it is one."""
    if kind := kind_of(tree):
        return "kind" if kind == DEPLOYMENT else None
    nodes = {key: tree.value.get(key) for key in ("serving", "service")}
    return next((key for key, node in nodes.items() if node and node.value is not None), None)


def check_purpose(tree: Node, serves: bool | None) -> None:
    """A server that ran as a job would hold its GPUs for ever, and a job that was served would repeat."""
    key = server_key(tree)
    if key and serves is False:
        raise SpecError(located(tree, (key,), "describes a server. Pass it to KonduktorServeOperator."))
    if serves and kind_of(tree) == JOBSET:
        raise SpecError(located(tree, ("kind",), "describes a job. Pass it to KonduktorLaunchOperator."))
    if serves and not key:
        raise SpecError(located(tree, ("serving",), "is required. Add serving: {min_replicas: 1}."))
