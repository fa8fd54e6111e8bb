title: Repulsive networks
author: The repulsive contributors
copyright: "2027"
only_build_toc_files: true
exclude_patterns: [".*", "**/.*", _build, "**/generated/*.ipynb"]
bibtex_bibfiles: [book/references.bib]

# `make book` executes the chapters in parallel beforehand.
execute:
  execute_notebooks: "off"

latex:
  use_jupyterbook_latex: false # It would turn `numfig` on again.

parse:
  myst_enable_extensions: [colon_fence, dollarmath, fieldlist]

sphinx:
  extra_extensions: [sphinx.ext.autodoc, sphinx.ext.napoleon, sphinx-mathjax-offline]
  local_extensions:
    support.publish: notebooks
  config:
    autodoc_member_order: bysource
    autodoc_typehints: none
    autodoc_preserve_defaults: true
    napoleon_attr_annotations: false
    napoleon_use_ivar: true
    strip_signature_backslash: true # Without it, napoleon drops the underscore of `noise_std_`.
    myst_heading_anchors: 3
    numfig: false # Our numbers would clash with those of the paper's figures.
    toc_object_entries_show_parents: hide
    math_eqref_format: "Equation {number}"
    bibtex_default_style: plain
    html_static_path: [book/_static]
    html_css_files: [book.css]
    html_js_files: [book.js]
    html_copy_source: false
    html_scaled_image_link: false
    html_use_index: false
    html_context: {default_mode: auto}
    html_theme_options: {navbar_persistent: [], show_toc_level: 1, use_download_button: false}
    nb_render_markdown_format: myst
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
    nb_ipywidgets_js: {}
