"""Sphinx configuration. The source directory is the repository's root, so that a relative link
in a page resolves on the site as it does in a checkout."""

import importlib
import inspect
from pathlib import Path

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx import addnodes
from sphinx.util import logging

logger = logging.getLogger(__name__)

PUBLIC_MODULES = ["cmtp2_ext", "cmtp2_ext.estimator", "cmtp2_ext.metrics"]
NAVIGATION = {
    "Tasks": [
        "penalty",
        "regression",
        "classification",
        "audit",
        "repair",
        "deployment",
        "switching",
    ],
    "Reference": ["api", "ops", "models", "monotone-network", "distributions", "input", "maths"],
    "Measurements": ["evidence", "benchmark"],
    "Project": ["development", "cpu-kernels", "gpu-kernels", "../CHANGELOG"],
}
# Methods that torch or the package calls, and that a user does not.
INTERNAL_MEMBERS = """
    cdf_jump check_scale compute_slopes distances distribution_class edges expand extra_repr
    forward_members get_extra_state horizon interval_nll log_share output positions
    get_constants register_constant set_extra_state spreads tails transformation values
""".split()  # noqa: SIM905

project = "cmtp2_ext"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/api/*.rst", "bench/results/**.md"]
exclude_patterns = [".*", "build"]
templates_path = [str(Path(__file__).with_name("templates"))]

nitpicky = True
nitpick_ignore_regex = [  # Other libraries' names, to which an offline build cannot link.
    ("py:.*", r"\w+(Error|Warning|Interrupt)"),
    ("py:.*", r"(collections|numpy|torch|typing)\..+"),
]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
napoleon_use_ivar = True

html_theme = "furo"
html_title = project
html_math_renderer = "mathml"
html_show_copyright = False


def add_navigation(app, page_name, source):
    """Add the toctree directives here, so that the pages stay plain Markdown."""
    if page_name == root_doc:
        for caption, pages in NAVIGATION.items():
            entries = "\n".join(f"docs/{page}" for page in pages)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"
    elif page_name.startswith("bench/"):
        source[0] = "---\norphan: true\n---\n" + source[0]


def render_math(translator, node):
    """Write a formula as MathML, which a browser renders without a script or a network."""
    mathml = tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block))
    # Chromium puts no space between a function's name and its argument, as in log H.
    translator.body.append(mathml.replace("<mo>&Apply", '<mo rspace="0.17em">&Apply'))
    raise nodes.SkipNode


def list_public_names():
    """Return the qualified name of each public function and class, by its short name."""
    return {
        name: f"{module.__name__}.{name}"
        for module in map(importlib.import_module, PUBLIC_MODULES)
        for name in module.__all__
        if callable(getattr(module, name))
    }


def link_public_names(app, doctree):
    """Link each inline literal that is a public name to its page in the API reference."""
    public_names = list_public_names()
    for literal in list(doctree.findall(nodes.literal)):
        target = public_names.get(literal.astext().removeprefix("metrics."))
        if target and literal.parent.tagname in ("paragraph", "strong"):
            link = addnodes.pending_xref(refdomain="py", reftype="obj", reftarget=target)
            literal.replace_self(link)
            link += literal


def skip_member(app, kind, name, member, skip, options):
    """Keep the package's own public methods and properties, even those with no docstring."""
    function = member.fget if isinstance(member, property) else member
    is_own = inspect.isfunction(function) and function.__module__.startswith(project)
    is_private = name.startswith("_") and name != "__call__"
    return not is_own or is_private or name in INTERNAL_MEMBERS


def check_docstring(app, kind, name, member, options, lines):
    is_generated = bool(lines) and lines[0].startswith(f"{name.rpartition('.')[2]}(")  # dataclass
    if is_generated or not any(lines):
        logger.warning("%s has no docstring", name)


def check_reference_is_complete(app, environment):
    documented = environment.domains["py"].objects
    for name in list_public_names().values():
        if name not in documented:
            logger.warning("%s is public, but docs/api.md does not list it", name)


def setup(app):
    app.add_html_math_renderer("mathml", (render_math, None), (render_math, None))
    app.connect("source-read", add_navigation)
    app.connect("doctree-read", link_public_names)
    app.connect("autodoc-skip-member", skip_member)
    app.connect("autodoc-process-docstring", check_docstring)
    app.connect("env-check-consistency", check_reference_is_complete)
