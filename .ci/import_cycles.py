"""Fails if the modules of a crate import each other in a circle.

Cargo refuses a cycle between crates. This does the same for the files and folders that share a
parent module. A child may use its parent, and test modules may use anything.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ModulePath = tuple[str, ...]

COMMENT_OR_TESTS = re.compile(r"//[^\n]*|#\[cfg\(test\)\]\s*mod \w+ \{.*", re.DOTALL)
USE = re.compile(r"^ *(?:pub\S* )?use ([^;]+);", re.MULTILINE)
INLINE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def use_paths(tree: str) -> Iterator[ModulePath]:
    """Flattens `a::{b, c::d}` to `a::b` and `a::c::d`."""
    prefixes: list[ModulePath] = [()]
    path: ModulePath = ()
    for token in re.findall(r"\bas \w+|[\w*]+|[{},]", tree + ","):
        if token == "{":
            prefixes.append(path)
        elif token in "},":
            if path != prefixes[-1]:
                yield path
            if token == "}":
                prefixes.pop()
            path = prefixes[-1]
        elif not token.startswith("as "):
            path += (token,)


class Crate:
    def __init__(self, source: Path) -> None:
        self.code: dict[ModulePath, str] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            if not any(part.endswith("tests") or part in ("main", "bin") for part in parts):
                module = parts[:-1] if parts[-1] in ("mod", "lib") else parts
                self.code[module] = COMMENT_OR_TESTS.sub("", file.read_text())
        # A parent's `use` lets its children name an item without naming the module that has it.
        self.aliases = {
            (*module, path[-1]): self.absolute(module, path)
            for module, code in self.code.items()
            for tree in USE.findall(code)
            for path in use_paths(tree)
        }

    def absolute(self, module: ModulePath, path: ModulePath) -> ModulePath:
        if path[0] == "crate":
            return path[1:]
        while path and path[0] == "super":
            module, path = module[:-1], path[1:]
        return module + path

    def defining_module(self, path: ModulePath) -> ModulePath:
        module: ModulePath = ()
        for name in path:
            item = (*module, name)
            if item not in self.code:
                alias = self.aliases.get(item, item)
                return module if alias[: len(item)] == item else self.defining_module(alias)
            module = item
        return module

    def cycles(self) -> Iterator[str]:
        imports: dict[ModulePath, dict[ModulePath, str]] = defaultdict(dict)
        for module, code in self.code.items():
            trees = USE.findall(code) + INLINE_PATH.findall(USE.sub("", code))
            for path in (path for tree in trees for path in use_paths(tree)):
                used = self.defining_module(self.absolute(module, path))
                pairs = enumerate(zip(module, used, strict=False), start=1)
                if depth := next((depth for depth, (one, other) in pairs if one != other), None):
                    imports[module[:depth]][used[:depth]] = (
                        f"{'::'.join(module)} uses {'::'.join(path)}"
                    )
        while True:
            try:
                return TopologicalSorter(imports).prepare()
            except CycleError as error:
                circle = error.args[1][::-1]
                yield "; ".join(map(lambda one, next_: imports[one][next_], circle, circle[1:]))
                del imports[circle[0]][circle[1]]


def main() -> None:
    crates = [Path(manifest).parent / "src" for manifest in sys.argv[1:]]
    cycles = [f"{source}: {cycle}" for source in crates for cycle in Crate(source).cycles()]
    sys.exit("\n".join(cycles) or None)


if __name__ == "__main__":
    main()
