"""The part of a logger that the provider uses. A task's log and the command line's console both have it."""

from typing import Any, Protocol


class Logger(Protocol):
    def info(self, text: str, /, *arguments: Any) -> Any: ...

    def warning(self, text: str, /, *arguments: Any) -> Any: ...

    def error(self, text: str, /, *arguments: Any) -> Any: ...
