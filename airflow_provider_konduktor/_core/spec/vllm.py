"""Tell from `run` that a server is vLLM, and on which port it listens."""

import re

MODULE = re.compile(r"-m\s*vllm\.entrypoints\.openai\.api_server\b")
COMMAND = re.compile(r"(?<![\w.-])vllm(?:\s|\\\n)+serve(?![\w-])")
COMMENT = re.compile(r"(?<!\S)#.*")


def _code(run: str) -> str:
    """With each comment blanked, so that places in it stay as they are."""
    return COMMENT.sub(lambda found: " " * len(found[0]), run)


def _arguments(run: str) -> str | None:
    """The rest of the command that starts it, if one does."""
    if not (found := MODULE.search(code := _code(run)) or COMMAND.search(code)):
        return None
    return code[found.end() :].replace("\\\n", " ").partition("\n")[0]


def is_vllm(run: str) -> bool:
    return _arguments(run) is not None


def has_flag(run: str, flag: str) -> bool:
    return bool(re.search(rf"\s{flag.replace('-', '[-_]')}[\s=]", _arguments(run) or ""))


def port_in(run: str) -> int | None:
    found = re.search(r"\s--port(?:=|\s+)[\"']?([1-9]\d{0,4})\b", _arguments(run) or "", re.A)
    return int(found[1]) if found and int(found[1]) <= 65535 else None


def takes_our_flags(run: str) -> bool:
    return bool(MODULE.search(_code(run)))


def with_flags(run: str, flags: dict[str, object]) -> str:
    """Konduktor adds these to the module's command, and its files rely on that. Those given stay."""
    if not (found := MODULE.search(_code(run))):
        return run
    added = "".join(f" {flag} {value}" for flag, value in flags.items() if not has_flag(run, flag))
    return run[: found.end()] + added + run[found.end() :]
