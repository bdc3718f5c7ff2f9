"""MkDocs hooks that choose the site's pages, and write those of the API reference.

Each file has the same path in the site as in the repository, so one link works in both.
"""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/*.md", "examples/README.md", "packages/*/README.md")
LINKED_FILES = ("LICENSE", "docs/plots/*", "examples/**/*.py")
PACKAGES = ("zpp_train", "zpp_optim", "zpp_comm", "zpp_quant", "zpp_core")
# These need Hugging Face's libraries, so `__all__` leaves them out.
OPTIONAL = ("zpp_train.Trainer", "zpp_train.TrainingArguments", "zpp_train.Accelerator")
# Classes that users get as results and never build, with their headings.
RETURNED = {
    "zpp_train._runtime.optimizer.PreparedOptimizer": "The optimizer from prepare",
    "zpp_train._frontends.deepspeed.engine.Engine": "The engine from initialize",
}


def _paths(patterns):
    return [p.relative_to(ROOT).as_posix() for each in patterns for p in sorted(ROOT.glob(each))]


def _exported(module):
    for name in module.exports:
        member = module[str(name)]
        yield from _exported(member) if member.is_module else [member]


def _reference(package):
    """A package's page. docs_check.py checks the docstrings of whatever such a page names."""
    module = griffe.load(package, search_paths=ROOT.glob("packages/*/src"), allow_inspection=False)
    parts = [f"# {package}", module.docstring.value]
    parts += [f"::: {member.path}" for member in _exported(module)]
    parts += [f"::: {path}" for path in OPTIONAL if path.startswith(package)]
    for path, heading in RETURNED.items():
        if path.startswith(package):
            options = f"heading: {heading}, toc_label: {heading}, merge_init_into_class: false"
            parts.append(f"::: {path}\n    options: {{{options}}}")
    return "\n\n".join(parts)


def on_config(config):
    # The manual has the order of the README's table, and then the pages which that lacks.
    readme, pages = (ROOT / "README.md").read_text("utf-8"), _paths(["docs/*.md"])
    listed = re.findall(r"\]\((docs/[^)#]+\.md)", readme.partition("| Page |")[2])
    config.nav = [
        {"Overview": "README.md"},
        {"Manual": [page for page in dict.fromkeys([*listed, *pages]) if page in pages]},
        {"Examples": "examples/README.md"},
        {"Packages": [{path.split("/")[1]: path} for path in _paths(["packages/*/README.md"])]},
        {"API reference": [{package: f"api/{package}.md"} for package in PACKAGES]},
    ]


def on_files(files, config):
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    place = str(ROOT), config.site_dir, config.use_directory_urls
    ours = [File(path, *place) for path in _paths(PAGES + LINKED_FILES)]
    api = [File.generated(config, f"api/{name}.md", content=_reference(name)) for name in PACKAGES]
    return Files([*of_theme, *ours, *api])
