"""This script calls the function of a @task.konduktor, in the user's image, on Python 3.8 or later."""

from __future__ import annotations

import ast
import asyncio
import base64
import dataclasses
import datetime
import decimal
import inspect
import io
import json
import linecache
import logging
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


def define(payload: dict[str, Any]) -> types.ModuleType:
    """Build a module from the function and the parts of the DAG file that it uses."""
    import __future__

    module = sys.modules["konduktor_function"] = types.ModuleType("konduktor_function")
    module.__file__ = file = payload["file"]
    vars(module).update(unpickle(payload["constants"], module))
    statements = sorted([*payload["statements"], payload["definition"]])
    # The DAG file is not in the pod, so give linecache its lines for tracebacks and for inspect.
    lines: list[str] = []
    for line, text in statements:
        lines += ["\n"] * (line - 1 - len(lines)) + text.splitlines(True)[max(len(lines) + 1 - line, 0) :]
    linecache.cache[file] = (0, None, lines, file)
    flags = __future__.annotations.compiler_flag if payload["lazy_annotations"] else 0
    for line, text in statements:
        # Dedenting a nested statement would change its multi-line strings, so it goes inside an `if` instead.
        header = "if True:\n" if text[0].isspace() else ""
        tree = ast.parse("\n" * (line - 1 - bool(header)) + header + text, file)
        if [line, text] == payload["definition"]:
            simplify_signature(tree)
        exec(compile(tree, file, "exec", flags, dont_inherit=True), vars(module))
    return module


def unpickle(text: str, module: types.ModuleType) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return getattr(module, name)

    return Unpickler(io.BytesIO(base64.b64decode(text))).load()


def call(payload: dict[str, Any]) -> Any:
    """Define the function, call it with the pickled arguments, and return its value."""
    module = define(payload)
    function = getattr(module, payload["name"])
    args, kwargs, function.__defaults__, function.__kwdefaults__ = unpickle(payload["arguments"], module)
    value = function(*args, **kwargs)
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def simplify_signature(tree: ast.Module) -> None:
    """Drop the function's annotations and defaults, which may use any name of the DAG file."""
    kinds = (ast.FunctionDef, ast.AsyncFunctionDef)
    definition = next(each for each in ast.walk(tree) if isinstance(each, kinds))
    definition.returns = None
    signature = definition.args
    signature.defaults = []
    signature.kw_defaults = [None] * len(signature.kwonlyargs)
    for each in ast.walk(signature):
        if isinstance(each, ast.arg):
            each.annotation = None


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


def with_locations(value: dict[Any, Any]) -> dict[Any, Any]:
    """Add where the job's files are, for the task that compares the results of a mapped function."""
    uri = os.environ.get("KONDUKTOR_OUTPUT_URI")
    folders = {
        "output_uri": ("KONDUKTOR_OUTPUT_DIR", ""),
        "checkpoint_uri": ("KONDUKTOR_CHECKPOINT_DIR", ".checkpoint"),
    }
    if "_KONDUKTOR_DISCARD_OUTPUTS" in os.environ:
        del folders["output_uri"]
    if "_KONDUKTOR_CHECKPOINTS" not in os.environ:
        del folders["checkpoint_uri"]
    for key, (variable, suffix) in folders.items():
        if uri and key not in value and any(Path(os.environ[variable]).glob("*")):
            value = {**value, key: uri + suffix}
    return value


def prepare() -> dict[str, Any]:
    """Set up this process, and return the payload."""
    # Show INFO without adding a handler, so that the function's own logging.basicConfig still works.
    logging.getLogger().setLevel(logging.INFO)
    if logging.lastResort:
        logging.lastResort.setLevel(logging.INFO)
    return dict(json.loads(Path(__file__).with_name("function.json").read_bytes()))


def main() -> None:
    payload = prepare()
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
        sys.exit(1)
    if is_rank_0 and value is not None:
        write_result(with_locations(value) if payload["is_mapped"] and isinstance(value, dict) else value)


if __name__ == "__main__":
    main()
elif (
    __name__ == "__mp_main__"
):  # A process that multiprocessing has spawned needs the module to unpickle its work.
    define(prepare())
