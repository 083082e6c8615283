"""Input that is over a limit, each in the form that costs most to refuse, with the limit's words."""

BASE = "run: echo hi\nresources: {image_id: a}\n"


def _alias_bomb():
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["k0: &k0 x", *levels])


def _merge_bomb():
    keys = ", ".join(f"k{n}: 1" for n in range(5000))
    return f"a: &a {{{keys}}}\nenvs: {{<<: [{', '.join(['*a'] * 100_000)}]}}\n"


def _shared_lists():
    value = ["x"]
    for _ in range(40):
        value = [value, value]
    return {"run": "a", "envs": {"A": value}}


def _deep_dict():
    value = {}
    for _ in range(5000):
        value = {"a": value}
    return value


CASES = {
    "a large file": (lambda: BASE + "#" * (20 << 20), "limit of 1 MiB"),
    "deep lists": (lambda: BASE + "envs: " + "[" * 1_000_000, "limit of 64 levels"),
    "deep blocks": (lambda: BASE + "envs:\n" + "- " * 500_000, "limit of 64 levels"),
    "a deep dict": (_deep_dict, "limit of 64 levels"),
    "many values": (lambda: BASE + "envs: [" + "a," * 500_000 + "]", "limit of 50,000"),
    "many keys": (lambda: BASE + "".join(f"k{n}: 1\n" for n in range(100_000)), "limit of 50,000"),
    "many documents": (lambda: "--- a\n" * 170_000, "limit of 50,000"),
    "an alias bomb": (_alias_bomb, "aliases expand to more than the limit"),
    "a merge bomb": (_merge_bomb, "aliases expand to more than the limit"),
    "aliases of long text": (lambda: f"a: &a {'x' * 500_000}\nb: [{'*a,' * 9999}]", "or 8 MiB"),
    "aliases of a template": (lambda: f"a: &a {{{{ 'x' * 500000 }}}}\nb: [{'*a,' * 9999}]", "or 8 MiB"),
    "a dict of shared lists": (_shared_lists, "limit of 50,000"),
    "many tags": (lambda: BASE + "setup: " + "{{1}}" * 200_000, "limit of 2,000"),
    "a long expression": (lambda: BASE + "setup: {{ [" + "1," * 500_000 + "] }}", "limit of 20,000"),
    "many templated lines": (lambda: "{{ 1 }}" + "\n" * 1_000_000, "limit of 8 MiB"),
    "a loop of text": (
        lambda: "{% for _ in range(99999) %}" + "x" * 999 + "{% endfor %}\n",
        "limit of 8 MiB",
    ),
    "a loop of values": (
        lambda: "{% for _ in range(99999) %}{{ 'x' * 99999 }}{% endfor %}\n",
        "limit of 8 MiB",
    ),
    "empty loops": (lambda: "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3 + "\n", "limit of 50,000"),
    "a long product": (lambda: BASE + "setup: {{ 'x' * 10**10 }}", "limit of 8 MiB"),
    "many alternatives": (
        lambda: (
            "run: a\nresources:\n"
            + "".join(f"  k{n}: 1\n" for n in range(8000))
            + f"  any_of: [{'{},' * 2000}]"
        ),
        "There are more",
    ),
    "many ports": (lambda: f"run: a\nresources: {{ports: [{'1-1000,' * 45_000}]}}", "limit of 1,000"),
    "many volumes": (
        lambda: BASE + "volumes:\n" + "".join(f"  /a{n}: a\n" for n in range(24_000)),
        "limit of 100",
    ),
    "many nodes": (lambda: BASE + "num_nodes: 1025", "from 1 to 1,024"),
    "many nodes in a full file": (
        lambda: (
            BASE + "envs:\n" + "".join(f"  A{n}: {'x' * 30}\n" for n in range(24_000)) + "num_nodes: 1025"
        ),
        "from 1 to 1,024",
    ),
    "many variables": (
        lambda: {
            "run": "a",
            "resources": {"image_id": "a"},
            "envs": {f"A{n}": "x" * 99_999 for n in range(20)},
        },
        "the limit is 1 MiB",
    ),
}
