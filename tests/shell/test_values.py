"""Tests that a template's value reaches a command as data, or is refused."""

import json
import random
import subprocess

import pytest

from airflow_provider_konduktor import SpecError, render
from tests.support.jobs import driver_and_workers, pod_config, pod_of, task
from tests.support.servers import manifest

PIECES = [
    *"$'\"`\\#;|&<>(){}[]*?!~ \n\té",
    "$(echo INJ)",
    "`echo INJ`",
    "; echo INJ",
    "$HOME",
    "\\\n",
    "a",
    "$$",
]
# Each of these scripts prints the value, and then a NUL.
PLACES = [
    "printf '%s\\0' {{ x }}",
    "printf '%s\\0' '{{ x }}'",
    'printf "%s\\0" "{{ x }}"',
    "A={{ x }}; printf '%s\\0' \"$A\"",
    'export A="{{ x }}"; printf \'%s\\0\' "$A"',
    'A="$(printf \'%s.\' "{{ x }}")"; printf \'%s\\0\' "${A%.}"',
    "A=$(case a in a) printf '%s.' '{{ x }}';; esac); printf '%s\\0' \"${A%.}\"",
    "# it's {{ x }}\nprintf '%s\\0' ${A:+}{{ x }} # \"",
    "cat <<END | head -c -1\n{{ x }}\nEND\nprintf '\\0'",
    "cat <<'END' | head -c -1\n{{ x }}\nEND\nprintf '\\0'",
    "cat <<END >/dev/null\nit's\nEND\nprintf '%s\\0' {{ x }}",
    "for a in {{ x }}; do printf '%s\\0' \"$a\"; done",
    "f() { printf '%s\\0' \"$1\"; }; f {{ x }}",
    'sh -c \'printf "%s\\0" "$1"\' sh {{ x }}',
]
HOSTILE = "a; echo INJ $(echo INJ)"


def script(run, **context):
    return render(task(run), context=context)[0]["stringData"]["run.sh"]


def output(text, shell=("/bin/bash",)):
    return subprocess.run([*shell, "-c", text], capture_output=True, check=True).stdout.decode()


@pytest.mark.parametrize("place", PLACES)
def test_any_value_arrives_unchanged(shell, place):
    chance = random.Random(place)
    values = [";" + "".join(chance.choices(PIECES, k=chance.randrange(8))) for _ in range(40)]
    run = "\n".join(place.replace("{{ x }}", f"{{{{ v[{index}] }}}}") for index in range(len(values)))
    assert output(script(run, v=values), shell).split("\0")[:-1] == values


def test_the_job_prints_the_value_and_does_not_run_it(run, shell):
    spec = "resources: {image_id: a}\nrun: printf '<%s>\\n' --x {{ params.x }}; echo done\n"
    assert run(spec, shell, context={"params": {"x": "a; echo INJ"}}).lines == [
        "<--x>",
        "<a; echo INJ>",
        "done",
    ]


@pytest.mark.parametrize(
    ("run", "value", "printed"),
    [
        ("echo $(( {{ x }} * 2 ))", 21, "42\n"),
        ("printf '<%s>' {{ x }}", "--lr 0.1 --name=a", "<--lr><0.1><--name=a>"),
        ("printf '<%s>' {{ x | join(' ') }}", ["--lr", 0.1], "<--lr><0.1>"),
        ("printf '<%s>' {% for each in x %}{{ each }} {% endfor %}", ["-a", "b;c d"], "<-a><b;c d>"),
        ("printf '<%s>' {{ x }}", "--layers [1,2] --glob *", "<--layers><[1,2]><--glob><*>"),
        ("printf '<%s>' {{ x }}", "lr=0.1 layers=[1,2]", "<lr=0.1><layers=[1,2]>"),
        ("printf '<%s>' {{ x }}", "torch>=2 numpy", "<torch>=2><numpy>"),
        ("printf '<%s>' {{ x }}", " train.py --layers [1,2]", "<train.py><--layers><[1,2]>"),
        ("printf '<%s>' {{ x }}", [1, -2], "<[1, -2]>"),
        ('[[ "{{ x }}" != a && 2 -gt 1 ]] && echo yes', "a;b", "yes\n"),
        ("printf '<%s>' a {{ x }} b", "", "<a><b>"),
        ("printf '<%s>' {{ x }}", {"a": "it's"}, '<{"a": "it\'s"}>'),
        ("{{ x }} hello", "echo -n", "hello"),
        ("echo ${A:-{{ x }}} `echo {{ x }}`", "s3://b/k", "s3://b/k s3://b/k\n"),
        ("bash -c 'echo {{ x }}'; eval echo {{ x }}", "a b", "a b\na b\n"),
        ("A={{ x }} printenv A", "1 echo INJ", "1 echo INJ\n"),
        ("env A={{ x }} printenv A", "1 echo INJ", "1 echo INJ\n"),
        ("A={{ x }} bash -c 'echo \"$A\"'", "a; b", "a; b\n"),
        ("echo eval {{ x }} | tr a b", "a; b", "evbl b; b\n"),
        ("{{ x | shell_code }}", "echo a; echo $((1 + 1))", "a\n2\n"),
        ("{{ \"echo '\" | shell_code }}{{ x }}'", "'; echo INJ", "'; echo INJ\n"),
    ],
)
def test_intended_uses_of_a_value_still_work(run, value, printed):
    assert output(script(run, x=value)) == printed


@pytest.mark.parametrize(
    ("run", "place"),
    [
        ("{{ x }}", "as the name of a command"),
        ("echo $(( {{ x }} ))", "in arithmetic"),
        ("(( n = {{ x }} ))", "in arithmetic"),
        ('[[ "{{ x }}" -eq 1 ]]', "where a numeric test would parse it"),
        ("a[{{ x }}]=1", "in the index of an array"),
        ("echo ${A:-{{ x }}}", "inside ${...}"),
        ("echo `echo {{ x }}`", "inside ${...}"),
        ("echo $'{{ x }}'", "inside ${...}"),
        ('echo "${{ x }}"', "right after a $"),
        ("echo \\{{ x }}", "right after a \\"),
        ("eval 'echo {{ x }}'", "where eval would parse it"),
        ('eval "$(echo {{ x }})"', "where eval would parse it"),
        ("trap 'echo {{ x }}' EXIT", "where trap would parse it"),
        ("ssh rank-1 echo '{{ x }}'", "where ssh would parse it"),
        ('sudo -E bash -o pipefail -lc "echo {{ x }}"', "where another shell would parse it"),
        ("mpirun -np 2 /bin/sh -c 'echo {{ x }}'", "where another shell would parse it"),
        ("echo 'echo {{ x }}' | sudo sh", "where sh would parse it"),
        ("bash <<'END'\necho {{ x }}\nEND", "where bash would parse it"),
        ("bash <<< 'echo {{ x }}'", "where bash would parse it"),
        ("source <(echo {{ x }})", "where source would parse it"),
        ("cat > go.sh <<END\necho {{ x }}\nEND", "where the shell that runs go.sh would parse it"),
        ("echo 'export A={{ x }}' >> ~/.bashrc", "where the shell that runs .bashrc would parse it"),
        ("declare -i n='{{ x }}'", "where declare would parse it"),
        ('A="{{ x }}"\nB="go $A"\neval "$B"', "where eval would parse it through $B"),
        ('N="{{ x }}"\necho $((N * 2))', "where arithmetic uses it through N"),
        ('run() { eval "$@"; }; run echo {{ x }}', "where eval would parse it through $@"),
        ('set -- "{{ x }}"; sh -c "echo $1"', "where another shell would parse it through $1"),
        ('read -r A <<< "{{ x }}"; eval $A', "where eval would parse it through $A"),
        ('echo "A={{ x }}" > .env; source .env', "where the shell that runs .env would parse it"),
        ("cat > $F <<END\necho {{ x }}\nEND\nbash $F", "where the shell that runs $F would parse it"),
        ('flock lock -c "echo {{ x }}"', "where flock would parse it"),
        ('echo {{ x }} | xargs -I@ sh -c "echo @"', "where xargs would parse it"),
        ("N={{ x }}; echo ${A[$N]}", "where arithmetic uses it through N"),
        ("N={{ x }}; echo ${A:0:$N}", "where arithmetic uses it through N"),
        ("N={{ x }}; [[ N -gt 1 ]]", "where arithmetic uses it through N"),
        ("declare -i N; N={{ x }}", "where arithmetic uses it through N"),
        ("f() { echo $(($1 * 2)); }; f {{ x }}", "where arithmetic uses it through 1"),
        ("if then {{ x }}", "and the script cannot be parsed"),
    ],
)
def test_a_value_that_cannot_be_data_is_refused(run, place):
    with pytest.raises(SpecError) as caught:
        script(run, x=HOSTILE)
    assert str(caught.value).startswith("spec: run gets shell syntax from a template on its line ")
    assert place in str(caught.value)
    assert "| shell_code" in str(caught.value)
    assert "INJ" not in str(caught.value)


@pytest.mark.parametrize(
    ("run", "value"),
    [
        ("cat <<END\n{{ x }}\necho INJ\nEND", "END"),
        ("cat <<'END'\n{{ x }}\nEND", "a\nEND\necho INJ"),
        ("a=$(cat <<'END'\n{{ x }}\nEND\n)", "END)\necho INJ"),
        ("train {{ x }}", "--name 'a b'"),
        ('bash -c "A={{ x }} train"', "1 echo INJ"),
    ],
)
def test_a_value_that_would_change_the_scripts_structure_is_refused(run, value):
    with pytest.raises(SpecError, match="gets shell syntax from a template"):
        script(run, x=value)


def test_a_variable_with_a_value_may_be_expanded_but_not_parsed_again(run):
    arguments = {"envs": {"A": "{{ x }}"}, "context": {"x": "a; echo INJ"}}
    assert run(task("""echo $A; bash -c 'echo "$A"'"""), **arguments).lines == ["a; echo INJ"] * 2
    with pytest.raises(SpecError, match=r"where another shell would parse it through \$A"):
        render(task('bash -c "echo $A"'), **arguments)


def test_setup_and_overrides_are_quoted_too_and_an_error_has_the_files_line():
    scripts = render(task("a"), overrides={"setup": "echo {{ x }}"}, context={"x": HOSTILE})[0]["stringData"]
    assert output(scripts["setup.sh"]) == f"{HOSTILE}\n"
    with pytest.raises(
        SpecError, match=r"spec:2: run gets shell syntax from a template on its line 2, where eval"
    ):
        render("resources: {image_id: a}\nrun: |\n  true\n  eval {{ x }}\n", context={"x": HOSTILE})


def as_kubernetes_runs(container):
    words = [
        each.replace("$$", "$") for each in (*container.get("command", ["sh"]), *container.get("args", ()))
    ]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "container",
    [
        {"command": ["sh", "-c", "echo {{ x }}"]},
        {"command": ["/bin/bash", "-eu", "-o", "pipefail", "-c"], "args": ['echo "{{ x }}"']},
        {"command": ["env", "bash"], "args": ["-ec", "--", "echo '{{ x }}'"]},
        {"args": ["-c", "echo {{ x }}"]},
        {"command": ["sh", "-c", 'echo "$0"', "{{ x }}"]},
        {"command": ["echo", "-e", "{{ x }}"]},
    ],
)
def test_a_containers_script_gets_a_value_as_data(container):
    jobset, deployment = driver_and_workers("a", "", ""), manifest("v")
    pod_of(jobset)["containers"] = [own := {"name": "a", "image": "a"} | container]
    deployment["spec"]["template"]["spec"]["containers"] = [own]
    context, sidecar = {"x": HOSTILE}, pod_config(initContainers=[own])
    containers = [
        pod_of(render(jobset, context=context)[-1])["containers"][0],
        render(deployment, context=context)[-1]["spec"]["template"]["spec"]["containers"][0],
        pod_of(render(task("a", **sidecar), context=context)[-1])["initContainers"][0],
        pod_of(render(task("a"), overrides=sidecar, context=context)[-1])["initContainers"][0],
    ]
    assert [as_kubernetes_runs(each) for each in containers] == [f"{HOSTILE}\n"] * 4


def test_a_value_that_kubernetes_would_write_into_a_script_is_refused():
    jobset = driver_and_workers("a", "echo $(A)", "true")
    with pytest.raises(SpecError, match=r'through \$\(A\), which Kubernetes expands. Write "\$A"'):
        render(jobset, envs={"A": "{{ x }}"}, context={"x": HOSTILE})
    assert "echo $(A)" in json.dumps(render(jobset, envs={"A": "{{ x }}"}, context={"x": "plain"}))
