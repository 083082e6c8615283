"""Provides inputs that exceed a limit, each with a part of the error message that it must cause.

Each input has the form that is the most expensive to refuse.
"""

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


def _jinja(source):
    return lambda: f"{BASE}setup: |\n  {source}\n"


LOOP = "{% set ns = namespace(a=FIRST) %}{% for _ in range(999) %}{% set ns.a = NEXT %}{% endfor %}"
TEXT, NUMBERS = "{% set a = 'x ' * 400000 %}", "{% set a = range(99999) | list %}"
# Without a limit, each of these would take minutes or gigabytes to render.
EXPRESSIONS = {
    "a tower of powers": "{{ 9**(9**9) }}",
    "squares of a number": LOOP.replace("FIRST", "9").replace("NEXT", "ns.a * ns.a"),
    "doubling by ~": "{% set a = 'xx' %}" + "{% set a = a ~ a %}" * 40,
    "doubling by +": LOOP.replace("FIRST", "'😀'").replace("NEXT", "ns.a + ns.a"),
    "doubling by extend": "{% set a = [1] %}" + "{% set _ = a.extend(a) %}" * 40,
    "shared lists, printed": "{% set a = [1] %}" + "{% set a = [a, a] %}" * 40 + "{{ a }}",
    "shared lists, compared": "{% set a, b = [1], [1] %}"
    + "{% set a, b = [a, a], [b, b] %}" * 40
    + "{{ a == b }}",
    "shared tuples, as a key": "{% set a = (1,) %}" + "{% set a = (a, a) %}" * 40 + "{{ {}[a] }}",
    "shared namespaces": "{% set a = 1 %}" + "{% set a = namespace(a=a, b=a) %}" * 40 + "{{ a }}",
    "a list of one long text": "{{ ['x' * 100000] * 100000 }}",
    "center": "{{ 'x' | center(10**9) }}",
    "center in a map": "{{ ['x'] | map('center', 10**9) | list }}",
    "ljust": "{{ 'x'.ljust(10**9) }}",
    "expandtabs": "{{ ('\\t' * 9999).expandtabs(99999) }}",
    "to_bytes": "{{ (1).to_bytes(10**9, 'big') }}",
    "a width after %": "{{ '%-0999999999d' % 1 }}",
    "a precision after %": "{{ '%(a).999999999f' % {'a': 1} }}",
    "a width as an argument": "{{ '%*d' | format(10**9, 1) }}",
    "a width in format": "{{ '{:0>999999999}'.format(1) }}",
    "a nested width in format": "{{ '{:{}}'.format(1, '999999999') }}",
    "one argument many times": "{{ ('{0}' * 9999).format('x' * 99999) }}",
    "replace": "{{ ('x' * 99999) | replace('', 'y' * 9999) }}",
    "translate": "{{ ('x' * 99999).translate({120: 'y' * 9999}) }}",
    "a long separator": "{{ range(9999) | join('x' * 99999) }}",
    "a long separator's method": "{{ ('x' * 99999).join('y' * 9999) }}",
    "indent": "{{ ('x\\n' * 9999) | indent(99999) }}",
    "an indent of JSON": "{{ range(999) | list | tojson(10**6) }}",
    "a separator by name": "{{ range(30000) | join(attribute='real', d='b' * 30000) }}",
    "a separator for an iterator": "{{ ('b' * 30000).join((['a'] * 30000) | reverse) }}",
    "a width in other digits": "{{ '{:\u0669\u0669\u0669\u0669\u0669\u0669\u0669\u0669\u0669}'.format(1) }}",
    "an indent for the macro json": "{{ macros.json.dumps([1], indent=3 * 10**8) }}",
    "batch": "{{ [1] | batch(10**9, 0) | list }}",
    "slice": "{{ [1] | slice(10**9) | list }}",
    "round": "{{ 1 | round(10**9, 'ceil') }}",
    "lipsum": "{{ lipsum(10**6) }}",
    "wordwrap": "{{ ('x' * 200000) | wordwrap(1) }}",
    "a sum of lists": "{{ ([[1]] * 60000) | sum(start=[]) }}",
    "strip": "{{ ('x' * 900000).strip('😀' * 900000 ~ 'x') }}",
    "equal hashes": "{{ range(0, 99999 * (2**61 - 1), 2**61 - 1) | unique | list }}",
    "sorting characters": "{{ ('xy' * 900000) | sort }}",
    "splitting in a loop": TEXT + "{% for _ in range(9999) %}{% set b = a.split() %}{% endfor %}",
    "copies": TEXT + "".join(f"{{% set a{n} = a[1:] %}}" for n in range(300)),
    "searching in a loop": NUMBERS + "{% for _ in a %}{% if -1 in a %}{% endif %}{% endfor %}",
    "a test in a loop": NUMBERS + "{{ a | select('in', a) | list }}",
    "loops that skip all": NUMBERS + "{% for _ in a %}{% for _ in a if false %}{% endfor %}{% endfor %}",
    "a long loop body": "{% for _ in range(49999) %}"
    + "{% if range.a is defined %}{% endif %}" * 900
    + "{% endfor %}",
}
CASES = {name: (_jinja(source), "limit of") for name, source in EXPRESSIONS.items()} | {
    "templates of many values": (
        lambda: {"run": "a", "envs": {f"A{n}": "{{ 'x' * 99999 }}" for n in range(9999)}},
        "limit of",
    ),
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
            + f"  any_of: [{'{},' * 64}]"
        ),
        "There are more",
    ),
    "too many alternatives": (
        lambda: f"run: a\nresources:\n  any_of: [{'{cpus: 1},' * 10_000}]",
        "more than 64 entries",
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
