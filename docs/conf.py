"""The site. From the repository's root: ``sphinx-build -W -c docs . site``.

Pages keep their places in the repository, so that one link serves both.
"""

import re
import shutil
import sys
from pathlib import Path

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.util import logging
from sphinx.util.nodes import make_refnode

project = html_title = "pyg_sets"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "datasets/README.md", "docs/*.md"]
exclude_patterns = [".*", "build", "runs", "site", "datasets/*/*"]
html_theme = "furo"
html_math_renderer = "mathml"
html_show_copyright = html_copy_source = False
myst_heading_anchors = 3
add_module_names = False
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
python_maximum_signature_line_length = 100
python_use_unqualified_type_names = True

logger = logging.getLogger(__name__)


def prepare_page(app, name, source):
    """The README's links make the navigation. A site has no folders to link to."""
    folder = Path(app.srcdir, name).parent
    link = re.compile(r"\[([^\]]+)\]\(([\w./-]+)\)")
    source[0] = link.sub(lambda m: m[1] if (folder / m[2]).is_dir() else m[0], source[0])
    if name == root_doc:
        targets = [target for _, target in link.findall(source[0].partition("## Manual")[2])]
        pages = dict.fromkeys(target for target in targets if target.endswith(".md"))
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *pages, "```\n"])


def skip_member(app, what, name, member, skip, options):
    if name == "propagate" or (getattr(member, "__doc__", "") or "").startswith("Alias for field"):
        return True
    return False if name == "forward" else None


def link_by_last_name(app, env, node, text):
    """A docstring may name what another module exports."""
    if node["refdomain"] == "py":
        found = env.domains["py"].find_obj(env, "", "", node["reftarget"], node["reftype"], 1)
        for name, entry in found[:1]:
            return make_refnode(
                app.builder, node["refdoc"], entry.docname, entry.node_id, text, name
            )
    return None


def write_formula(writer, node):
    """MathML needs no script, so the site reads the same offline."""
    formula = convert(node.astext(), display="inline" if type(node) is nodes.math else "block")
    if "\\" in formula:
        logger.warning("unknown command in the formula %s", node.astext(), location=node)
    writer.body.append(formula)
    raise nodes.SkipNode


def finish(app, error):
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")
        python = app.env.domains["py"]
        for module in python.modules:
            for name in sys.modules[module].__all__:
                if not any(known.endswith(f".{name}") for known in python.objects):
                    logger.warning("the API reference lacks %s.%s", module, name)


def setup(app):
    app.add_html_math_renderer("mathml", (write_formula, None), (write_formula, None))
    app.connect("source-read", prepare_page)
    app.connect("autodoc-skip-member", skip_member)
    app.connect("missing-reference", link_by_last_name)
    app.connect("build-finished", finish)
