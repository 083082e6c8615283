"""Tests that any text a user gives reaches the pod unchanged. The texts are random, with fixed seeds."""

import base64
import json
import random
import re

import pytest
import yaml
from airflow.sdk import literal

from airflow_provider_konduktor import render
from tests.support.jobs import Job, driver_and_workers, pod_of, task

PIECES = [
    *"$'\"`\\#:-|>&*!%@{}[],?~ \t\n\r\x01\x1b\x7f\x85\xa0\u2028\ufeffé训😀",
    *(
        "$$",
        "$(RANK)",
        "$(A0)",
        "${HOME}",
        "$(touch x)",
        "{{",
        "}}",
        "{{ 7 * 7 }}",
        "{% if x %}",
        "{#",
        "\r\n",
    ),
    *(
        "\n---\n",
        "\nnum_nodes: 9\n",
        ": ",
        " #",
        "null",
        "no",
        "1.10",
        "007",
        "<<",
        "*a",
        "!!str",
        ".yaml",
        ".sh",
    ),
]
# These are the ways in which a value can be written in a task file.
FORMS = ["{{ v[%d] }}", '"{{ v[%d] }}"', "'{{ v[%d] }}'", "|-\n    {{ v[%d] }}", ">-\n    {{ v[%d] }}"]
# This prints the variables and arguments as JSON, so that no shell tool can alter them.
DUMP = "import json, os, sys; print(json.dumps([dict(os.environ), sys.argv[1:]]))"


def texts(seed, count):
    chance = random.Random(seed)
    return ["".join(chance.choices(PIECES, k=chance.randrange(9))) for _ in range(count)]


def named(values, prefix="A"):
    return {f"{prefix}{index}": value for index, value in enumerate(values)}


def templated(count, prefix):
    return "".join(f"  {prefix}{index}: {FORMS[index % len(FORMS)] % index}\n" for index in range(count))


@pytest.mark.parametrize("seed", range(10))
def test_every_way_to_give_a_text_makes_the_same_objects(seed):
    values = texts(seed, 50)
    script = "#" + "".join(values)
    spec = task(script, envs=named(values))
    expected = render(literal(spec))
    assert expected[0]["stringData"]["run.sh"] == script
    found = {each["name"]: each.get("value") for each in pod_of(expected[-1])["containers"][0]["env"]}
    assert {name: re.sub(r"\$\$", "$", found[name]) for name in named(values)} == named(values)

    context = {"v": values, "script": script}
    file = "run: {{ script | shell_code }}\nresources: {image_id: 'busybox:1.37'}\nenvs:\n"
    file += templated(50, "A")
    expressions = named(f"{{{{ v[{index}] }}}}" for index in range(50))
    assert render(file, context=context) == expected
    assert render(file.replace("\n", "\r\n"), context=context) == expected
    assert render(literal(yaml.safe_dump(spec, sort_keys=False))) == expected
    assert render(task("{{ script | shell_code }}"), envs=expressions, context=context) == expected
    assert render(task("a"), overrides="{{ spec }}", context={"spec": spec}) == expected


def test_any_text_in_a_task_file_reaches_a_real_pod_unchanged(hook, kube):
    values = texts("task", 300)
    # The random text after `exit` never runs. The pod prints its copy of the script for comparison.
    script = f"python -c '{DUMP}' \"$(base64 -w0 /konduktor/job/run.sh)\"; exit\n" + "".join(values)
    env = "".join(f"        - {{name: C{index}, value: '{{{{ v[{index}] }}}}'}}\n" for index in range(300))
    file = (
        f"run: {{{{ script | shell_code }}}}\nresources: {{image_id: 'python:3.12-slim'}}\n"
        f"envs:\n{templated(300, 'B')}"
        f"config:\n kubernetes:\n  pod_config:\n   spec:\n    containers:\n      - env:\n{env}"
    )
    job = Job(
        hook, kube, hook.launch(file, envs=literal(named(values)), context={"v": values, "script": script})
    )
    job.wait()
    found, [copy] = json.loads(job.log(0)[0])
    expected = named(values) | named(values, "B") | named(values, "C")
    assert {name: found[name] for name in expected} == expected
    assert base64.b64decode(copy).decode() == script


def test_any_text_in_a_manifest_reaches_a_real_pod_and_its_own_references_still_expand(hook, kube):
    values, manifest = texts("manifest", 300), driver_and_workers("theirs", "", "")
    del manifest["spec"]["replicatedJobs"][1]
    expressions = [f"{{{{ v[{index}] }}}}" for index in range(300)]
    pod_of(manifest)["containers"][0] |= {
        "image": "python:3.12-slim",
        "command": ["python", "-c", DUMP],
        "args": [*expressions, "$(PLAIN) {{ '$(PLAIN)' }}"],
        "env": [{"name": name, "value": value} for name, value in named(expressions, "B").items()],
    }
    ref = hook.launch(manifest, envs=literal(named(values) | {"PLAIN": "x"}), context={"v": values})
    hook.wait(ref.name, timeout=180)
    found, arguments = json.loads(hook.logs(ref.name)[0])
    expected = named(values) | named(values, "B")
    assert {name: found[name] for name in expected} == expected
    assert arguments == [*values, "x $(PLAIN)"]
