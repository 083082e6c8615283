"""Tests what `_airflow` assumes about the objects of a DAG file, against the installed Task SDK."""

from unittest.mock import Mock

import pytest
from airflow.sdk import DAG, Asset, AssetAlias, BaseOperator, literal, task, task_group
from airflow.sdk.log import mask_secret

from airflow_provider_konduktor._airflow import mapping, task_context
from airflow_provider_konduktor._airflow.templating import CustomRendering, LiteralValue, ResolveMixin, redact
from airflow_provider_konduktor._airflow.xcom_readers import xcom_readers


class Marking(CustomRendering):
    template_fields = ("ours", "theirs")
    custom_fields = ("ours",)

    def __init__(self, ours, theirs="", **kwargs):
        super().__init__(**kwargs)
        self.ours, self.theirs = ours, theirs

    def _render_custom_fields(self, context, from_xcom):
        self.ours = f"unrendered {self.ours}"


@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "mapped"])
def test_airflow_leaves_our_fields_to_us_and_renders_the_others(mapped):
    with DAG("dag") as dag:
        if mapped:
            operator = Marking.partial(task_id="task", theirs="{{ 2 }}").expand(ours=["{{ 1 }}"])
        else:
            operator = Marking(task_id="task", ours="{{ 1 }}", theirs="{{ 2 }}")

    class Instance:
        map_index = 0
        task = operator

    context = {"dag": dag, "task": operator, "ti": Instance(), "params": {}, "dag_run": Mock(conf={})}
    operator.render_template_fields(context)
    assert context["task"].ours == "unrendered {{ 1 }}"
    assert context["task"].theirs == "2"


def test_literals_xcoms_and_params_have_the_types_that_we_expect():
    with DAG("dag") as dag:
        output = BaseOperator(task_id="first").output
    assert isinstance(literal("a"), LiteralValue)
    assert literal("a").value == "a"
    assert isinstance(output["key"], ResolveMixin)
    assert isinstance(dag.param("nodes", 2), ResolveMixin)
    assert mapping.xcom_source(output["key"]) == ("first", "key")
    assert mapping.xcom_source(output.map(str)) is None


def test_the_keys_that_tasks_take_are_found_in_every_kind_of_argument():
    def function(a=None, b=None):
        pass

    @task_group
    def group(a):
        task(function, task_id="grouped")(a)

    with DAG("dag"):
        source, other = BaseOperator(task_id="source"), BaseOperator(task_id="other")
        output = source.output
        source >> BaseOperator(task_id="only_after")
        Marking(task_id="plain", ours={"deep": [output["a"]]}, theirs=other.output["x"])
        Marking.partial(task_id="mapped", theirs=output["b"]).expand(ours=output.map(str))
        task(function, task_id="function")(output["c"])
        task(function, task_id="mapped_function").partial(a=output["d"]).expand(b=output)
        group.expand(a=output)
    assert set(xcom_readers(source)) == {
        ("plain", "a"),
        ("mapped", "b"),
        ("mapped", "return_value"),
        ("function", "c"),
        ("mapped_function", "d"),
        ("mapped_function", "return_value"),
        ("group.grouped", "return_value"),
    }


def test_an_instance_of_a_mapped_task_knows_the_tasks_that_take_its_xcoms():
    with DAG("dag"):
        source = Marking.partial(task_id="source").expand(ours=[1])
        Marking(task_id="reader", ours=source.output)
    assert list(xcom_readers(source.unmap({"ours": 1}))) == [("reader", "return_value")]


def test_airflow_masks_a_deep_value_only_when_it_is_given_a_depth():
    """When the second assertion fails, the deep masking of rendered fields can be deleted."""
    mask_secret("hunter22-contract")
    value = [[[[[[["hunter22-contract"]]]]]]]
    assert "hunter22" not in str(redact(value, None, 20))
    assert "hunter22" in str(redact(value))


def test_a_mapped_task_can_be_expanded_with_no_run():
    with DAG("dag"):
        product = Marking.partial(task_id="product").expand(ours=["a", "b"], theirs=["c"])
        listed = Marking.partial(task_id="listed").expand_kwargs([{"ours": "d"}])
        function = task(lambda number: number, task_id="function").expand(number=[5]).operator

    def expanded(operator, name):
        return {label: getattr(each, name) for label, each in mapping.instances(operator, BaseOperator, str)}

    assert expanded(product, "ours") == {"product[0]": "a", "product[1]": "b"}
    assert expanded(listed, "ours") == {"listed[0]": "d"}
    assert expanded(function, "op_kwargs") == {"function[0]": {"number": 5}}


def test_assets_and_references_to_them_are_the_outlets_that_get_our_summary():
    outlets = [Asset("a"), Asset.ref(name="b"), AssetAlias("c")]
    assert task_context.asset_outlets({"task": BaseOperator(task_id="task", outlets=outlets)}) == outlets[:2]
