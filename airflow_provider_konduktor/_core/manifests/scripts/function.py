"""This script calls the function of a @task.konduktor, in the user's image, on Python 3.8 or later."""

from __future__ import annotations

import ast
import asyncio
import base64
import dataclasses
import datetime
import decimal
import inspect
import json
import linecache
import os
import pickle
import sys
import traceback
import types
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# _core/pods/result.py reports a result that begins with this as an error.
UNSENDABLE = "::konduktor-unsendable::"


def call(payload: dict[str, Any]) -> Any:
    """Define the function from its source, call it with the pickled arguments, and return its value."""
    import __future__

    # The DAG file is not in the pod, so give linecache the source for tracebacks.
    file, source = payload["file"], payload["source"]
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    flags = __future__.annotations.compiler_flag if payload["lazy_annotations"] else 0
    module = sys.modules["konduktor_function"] = types.ModuleType("konduktor_function")
    exec(compile(parse_function(source, file), file, "exec", flags, dont_inherit=True), vars(module))
    function = getattr(module, payload["name"])
    arguments = pickle.loads(base64.b64decode(payload["arguments"]))
    args, kwargs, function.__defaults__, function.__kwdefaults__ = arguments
    value = function(*args, **kwargs)
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def parse_function(source: str, file: str) -> ast.Module:
    """Parse the function, and drop its annotations and defaults, which use names from the DAG file."""
    tree = ast.parse(source, file)
    kinds = (ast.FunctionDef, ast.AsyncFunctionDef)
    definition = next(each for each in ast.walk(tree) if isinstance(each, kinds))
    definition.returns = None
    signature = definition.args
    signature.defaults = []
    signature.kw_defaults = [None] * len(signature.kwonlyargs)
    for each in ast.walk(signature):
        if isinstance(each, ast.arg):
            each.annotation = None
    return tree


def as_json(value: Any) -> Any:
    """Convert a value that the json module cannot serialize, or raise TypeError."""
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers and arrays.
        return value.tolist()
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, (os.PathLike, decimal.Decimal, uuid.UUID)):
        return str(value)
    if isinstance(value, (Mapping, set, frozenset)):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


def write_result(value: Any) -> None:
    try:
        data = json.dumps(value, default=as_json, ensure_ascii=False, separators=(",", ":")).encode()
    except Exception as error:  # The work is done, so the job must not fail and be run again.
        data = f"{UNSENDABLE}{error}".encode(errors="replace")[:500]
    folder = Path(os.environ["KONDUKTOR_OUTPUT_DIR"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "result.json").write_bytes(data)


def main() -> None:
    payload = json.loads(Path(sys.argv[0]).with_name("function.json").read_bytes())
    # Replace this script's folder on sys.path, so that the workdir's modules can be imported.
    sys.path[0] = str(Path.cwd())
    # Under torchrun, RANK is the process's rank. It is read first, since the function may change it.
    is_rank_0 = os.environ["RANK"] == "0"
    try:
        value = call(payload)
    except Exception as error:
        # Leave this script's own frames out of the traceback.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        error.__traceback__ = frames
        traceback.print_exception(type(error), error, frames)
        if "TORCHELASTIC_ERROR_FILE" in os.environ:
            write_torchrun_error(error)
        sys.exit(1)
    if is_rank_0 and value is not None:
        write_result(value)


def write_torchrun_error(error: Exception) -> None:
    """Write the traceback to torchrun's error file.

    torchrun then ends its long failure report with the traceback, and the task's error shows that end.
    """
    stack = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    now = str(int(datetime.datetime.now().timestamp()))
    extra = {"py_callstack": stack, "timestamp": now}
    record = {"message": f"{type(error).__name__}: {error}", "extraInfo": extra}
    Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text(json.dumps({"message": record}))


if __name__ == "__main__":
    main()
