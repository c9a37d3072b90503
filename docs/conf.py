"""Sphinx's settings."""

project = "hpcshard"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
exclude_patterns = ["_build"]
html_theme_options = {"description": "Distributed tensors for MPI jobs", "page_width": "1100px"}
