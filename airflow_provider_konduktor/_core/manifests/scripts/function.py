"""Calls the function of a @task.konduktor. It runs in the user's image, on any Python from 3.8."""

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

# jobs/result.py makes an error of a result that begins so.
UNSENDABLE = "::konduktor-unsendable::"


def call(packet: dict[str, Any]) -> Any:
    import __future__

    # So that a traceback shows the lines of the DAG file, which is not here.
    file, source = packet["file"], packet["source"]
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    flags = __future__.annotations.compiler_flag if packet["lazy_annotations"] else 0
    module = sys.modules["konduktor_function"] = types.ModuleType("konduktor_function")
    exec(compile(bare(source, file), file, "exec", flags, dont_inherit=True), vars(module))
    function = getattr(module, packet["name"])
    args, kwargs, function.__defaults__, function.__kwdefaults__ = pickle.loads(
        base64.b64decode(packet["arguments"])
    )
    value = function(*args, **kwargs)
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def bare(source: str, file: str) -> ast.Module:
    """Without the annotations and defaults of its signature, which name things of the DAG file."""
    tree = ast.parse(source, file)
    definition = next(
        each for each in ast.walk(tree) if isinstance(each, (ast.FunctionDef, ast.AsyncFunctionDef))
    )
    signature, definition.returns = definition.args, None
    signature.defaults, signature.kw_defaults = [], [None] * len(signature.kwonlyargs)
    for each in ast.walk(signature):
        if isinstance(each, ast.arg):
            each.annotation = None
    return tree


def as_json(value: Any) -> Any:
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


def hand_back(value: Any) -> None:
    try:
        data = json.dumps(value, default=as_json, ensure_ascii=False, separators=(",", ":")).encode()
    except Exception as error:  # The work is done, so the job must not fail and be run again.
        data = f"{UNSENDABLE}{error}".encode(errors="replace")[:500]
    folder = Path(os.environ["KONDUKTOR_OUTPUT_DIR"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "result.json").write_bytes(data)


def main() -> None:
    packet = json.loads(Path(sys.argv[0]).with_name("function.json").read_bytes())
    # In place of this script's folder, so that the workdir's modules can be imported.
    sys.path[0] = str(Path.cwd())
    # torchrun makes RANK that of the process. Read now, since the function may change it.
    is_first = os.environ["RANK"] == "0"
    try:
        value = call(packet)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        error.__traceback__ = frames
        traceback.print_exception(type(error), error, frames)
        if "TORCHELASTIC_ERROR_FILE" in os.environ:
            tell_torchrun(error)
        sys.exit(1)
    if is_first and value is not None:
        hand_back(value)


def tell_torchrun(error: Exception) -> None:
    """Its long account of a failure then ends with the traceback, and the task's error shows that end."""
    stack = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    now = str(int(datetime.datetime.now().timestamp()))
    told = {
        "message": f"{type(error).__name__}: {error}",
        "extraInfo": {"py_callstack": stack, "timestamp": now},
    }
    Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text(json.dumps({"message": told}))


if __name__ == "__main__":
    main()
