"""This module walks a local folder as git would, and leaves out what its ignore files match.

pathspec only translates each pattern to a regular expression. Its own matching differs from git's: `a/**`
matches the folder `a` itself, for example, and `?` matches a character where git matches a byte.
"""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec

ALWAYS_SKIPPED = (".git", "__pycache__")
# If the folder has one of these, .gitignore is not read, so that a job can get a file that git ignores.
OWN_IGNORE_FILES = (".skyignore", ".konduktorignore")
GIT_IGNORE = ".gitignore"


@dataclass(frozen=True)
class _Rule:
    """One line of an ignore file, for the paths under `base`."""

    base: str
    pattern: re.Pattern[str]
    ignores: bool
    only_folders: bool

    def matches(self, path: str, is_folder: bool) -> bool:
        found = self.pattern.search(_bytewise(path[len(self.base) :]))
        # pathspec also matches a path whose ancestor matches, and marks that with a group. The walk has
        # already decided about the ancestor, so such a match must not count.
        return bool(found and not found.lastgroup and (is_folder or not self.only_folders))


def _bytewise(text: str) -> str:
    """Return one character for each byte of a name or a pattern, since git's ? and [ ] match one byte."""
    return os.fsencode(text).decode("ascii", "surrogateescape")


def _rules(file: Path, base: Path) -> Iterator[_Rule]:
    """Yield the rules of an ignore file, if it exists, for the paths under `base`."""
    if (file.is_symlink() and file.name == GIT_IGNORE) or not file.is_file():
        return
    data = file.read_bytes()
    for line in re.split(r"\r?\n", _bytewise(data.decode(json.detect_encoding(data), "surrogateescape"))):
        line = re.sub(r"(?<!\\) +$", "", line)
        with suppress(ValueError, re.error):  # git skips an invalid line too.
            for each in GitIgnoreSpec.from_lines([line.removesuffix("/")]).patterns:
                if each.regex and each.include is not None:
                    pattern = re.compile(each.regex.pattern, re.S)
                    yield _Rule(f"{str(base).rstrip('/')}/", pattern, each.include, line.endswith("/"))


class Folder:
    """A local folder and its ignore rules.

    `with_gitignore` is false for a fresh clone, in which every file is tracked.

    Attributes:
        ignored: The paths that the rules left out, which `walk` fills in.
        own_files: The names from OWN_IGNORE_FILES that the folder has at its top.
        ignore_files: The names of the ignore files that are read at each level.
    """

    def __init__(self, root: Path, with_gitignore: bool = True) -> None:
        self.root = root
        self.ignored: set[Path] = set()
        self.own_files = [name for name in OWN_IGNORE_FILES if (root / name).is_file()]
        self.ignore_files = self.own_files or ([GIT_IGNORE] if with_gitignore else [])

    def walk(self) -> Iterator[Path]:
        """Yield the files, folders and links that are not ignored.

        A link is never followed, so nothing outside the folder is read.
        """
        return self._walk(self.root, list(self._rules_from_above()), False)

    def _walk(self, folder: Path, rules: list[_Rule], all_ignored: bool) -> Iterator[Path]:
        for name in self.ignore_files:
            rules = [*rules, *_rules(folder / name, folder)]
        for path in sorted(folder.iterdir()):
            is_folder = path.is_dir() and not path.is_symlink()
            if path.name in ALWAYS_SKIPPED or not (is_folder or path.is_symlink() or path.is_file()):
                continue
            # The last rule that matches decides.
            decisions = (rule.ignores for rule in reversed(rules) if rule.matches(str(path), is_folder))
            ignored = all_ignored or next(decisions, False)
            if ignored and path not in self._tracked:
                self.ignored.add(path)
                continue
            yield path
            if is_folder and self.ignore_files == [GIT_IGNORE] and os.path.lexists(path / ".git"):
                # A submodule has only its own rules.
                submodule = Folder(path)
                yield from submodule.walk()
                self.ignored |= submodule.ignored
            elif is_folder:
                yield from self._walk(path, rules, ignored)

    def _rules_from_above(self) -> Iterator[_Rule]:
        """Yield the repository's rules from outside the folder, with the lowest precedence first."""
        if self._repository:
            yield from _rules(self._repository / ".git/info/exclude", self._repository)
            for folder in reversed(self.root.parents):
                if folder.is_relative_to(self._repository):
                    yield from _rules(folder / GIT_IGNORE, folder)

    @cached_property
    def _repository(self) -> Path | None:
        """Return the root of the enclosing git repository, or None if git's rules do not apply."""
        found = (each for each in (self.root, *self.root.parents) if os.path.lexists(each / ".git"))
        return next(found, None) if self.ignore_files == [GIT_IGNORE] else None

    @cached_property
    def _tracked(self) -> set[Path]:
        """Return the files that git tracks, and their folders, since git never ignores a tracked file."""
        names = b""
        if self._repository:
            # safe.directory is set because a checkout often belongs to another user, who syncs it.
            command = ["git", "-c", "core.fsmonitor=false", "-c", "safe.directory=*", "ls-files", "-z"]
            with suppress(OSError):  # The worker may have no git.
                names = subprocess.run(command, cwd=self.root, capture_output=True).stdout
        files = [Path(os.fsdecode(name)) for name in names.split(b"\0") if name]
        return {self.root / each for file in files for each in (file, *file.parents)}
