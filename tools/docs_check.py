"""A MkDocs hook that warns of what the API reference's docstrings lack, which fails the build.

mkdocstrings itself warns of the opposite: an argument that only the docstring has.
"""

import logging
import re

import griffe

_logger = logging.getLogger("mkdocs.hooks.docs_check")
_NAMING_SECTIONS = griffe.DocstringSectionParameters, griffe.DocstringSectionAttributes
# The last is that of a context manager which yields nothing.
_NO_RESULTS = "None", "NoReturn", "Iterator[None]"
# A method whose docstring begins like this mirrors another library's, which has the details.
_MIRRORS = "As `"


def _gaps(path, item):
    """The paths of `item` and of its public methods, each with something that is not described."""
    if item.docstring is None:
        yield path, "a docstring"
    elif _needs_details(path, item):
        sections = item.docstring.parsed
        entries = (e for s in sections if isinstance(s, _NAMING_SECTIONS) for e in s.value)
        named = {"self", "cls", *(entry.name.lstrip("*") for entry in entries)}
        yield from (
            (path, f"the argument {p.name}") for p in item.parameters if p.name not in named
        )
        has_result = item.is_function and str(item.returns) not in _NO_RESULTS
        if has_result and not any(isinstance(s, griffe.DocstringSectionReturns) for s in sections):
            yield path, "its result"
    if item.is_class:
        for name, member in item.members.items():
            if not name.startswith("_") and (member.is_function or "property" in member.labels):
                yield from _gaps(f"{path}.{name}", member)


def _needs_details(path, item):
    if item.is_class:  # Users never call the constructor of a class that has no public name.
        return "._" not in path
    mirrors = item.parent.is_class and item.docstring.value.startswith(_MIRRORS)
    return item.is_function and not mirrors


def on_page_content(html, page, config, files):
    for path in re.findall(r"^::: (\S+)", page.markdown, re.MULTILINE):
        handler = config.plugins["mkdocstrings"].get_handler("python")
        for where, what in _gaps(path, handler.collect(path, handler.get_options({}))):
            _logger.warning("The reference of %s lacks %s", where, what)
