"""This module detects from a task's `run` that the server is vLLM, and finds the port that it listens on."""

import re

MODULE = re.compile(r"-m\s*vllm\.entrypoints\.openai\.api_server\b")
COMMAND = re.compile(r"(?<![\w.-])vllm(?:\s|\\\n)+serve(?![\w-])")
COMMENT = re.compile(r"(?<!\S)#.*")


def _without_comments(run: str) -> str:
    """Return the script with its comments replaced by spaces, so that offsets do not change."""
    return COMMENT.sub(lambda found: " " * len(found[0]), run)


def _arguments(run: str) -> str | None:
    """Return the arguments of the command that starts vLLM, or None if no command does."""
    code = _without_comments(run)
    found = MODULE.search(code) or COMMAND.search(code)
    return code[found.end() :].replace("\\\n", " ").partition("\n")[0] if found else None


def is_vllm(run: str) -> bool:
    return _arguments(run) is not None


def has_flag(run: str, flag: str) -> bool:
    return bool(re.search(rf"\s{flag.replace('-', '[-_]')}[\s=]", _arguments(run) or ""))


def port_in(run: str) -> int | None:
    """Return the value of vLLM's --port, or None if it is not given as a valid number."""
    found = re.search(r"\s--port(?:=|\s+)[\"']?([1-9]\d{0,4})\b", _arguments(run) or "", re.A)
    return int(found[1]) if found and int(found[1]) <= 65535 else None


def runs_as_module(run: str) -> bool:
    """Return whether vLLM starts with `python -m`, which is the form that `with_flags` changes."""
    return bool(MODULE.search(_without_comments(run)))


def with_flags(run: str, flags: dict[str, object]) -> str:
    """Return `run` with each flag that it lacks added to vLLM's `python -m` command.

    Konduktor adds these flags, and task files written for it rely on that.
    """
    if not (found := MODULE.search(_without_comments(run))):
        return run
    added = "".join(f" {flag} {value}" for flag, value in flags.items() if not has_flag(run, flag))
    return run[: found.end()] + added + run[found.end() :]
