import pytest

from airflow_provider_konduktor import SpecError
from airflow_provider_konduktor._core.spec.load import load_spec
from airflow_provider_konduktor._core.spec.templates import Templates


@pytest.fixture
def loaded(tmp_path):
    def loaded(content, context=None, **arguments):
        (tmp_path / "task.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_spec("task.yaml", folder=tmp_path, templates=Templates(context or {}), **arguments)

    return loaded


@pytest.fixture
def load(loaded):
    return lambda *arguments, **keywords: loaded(*arguments, **keywords).task


@pytest.fixture
def error(loaded):
    def error(*arguments, **keywords):
        with pytest.raises(SpecError) as caught:
            loaded(*arguments, **keywords)
        return str(caught.value)

    return error
