title: Are Vision Transformers always more robust than CNNs?
author: the paperlib developers
copyright: "2027"

repository:
  url: "" # replaces REPOSITORY_URL in the pages. If empty, it is read from the git remote `origin`

execute:
  execute_notebooks: "off" # papermill has run them

html:
  home_page_in_navbar: true

bibtex_bibfiles: [references.bib]

parse:
  myst_enable_extensions: [colon_fence, deflist, dollarmath, linkify, substitution]

sphinx:
  config:
    # Jupyter Book's own list has sphinx_thebe, whose script fails on every page.
    extensions:
      - sphinx_togglebutton
      - sphinx_copybutton
      - myst_nb
      - jupyter_book
      - sphinx_comments
      - sphinx_external_toc
      - sphinx_design
      - sphinx_book_theme
      - sphinxcontrib.bibtex
      - sphinx.ext.autodoc
      - sphinx.ext.napoleon
      - paperlib.cli.sphinx_extension
    autodoc_mock_imports: [timm, torch, torchvision] # importing them takes seconds
    autodoc_typehints: description
    autodoc_preserve_defaults: true
    html_domain_indices: false
    html_use_index: false
    html_search_scorer: search_scorer.js
    python_use_unqualified_type_names: true
    toc_object_entries_show_parents: hide
    napoleon_attr_annotations: false # a type such as numpy.str_ would be parsed as a link
    napoleon_use_ivar: true
    bibtex_default_style: plain
    bibtex_reference_style: author_year
    html_context: {default_mode: auto} # unset, the theme logs an error on a first visit
    html_theme_options:
      # Unless this is set here, pydata-sphinx-theme 0.17 overrides the book theme's empty value and
      # adds a second header. The scripts then bind to that header's hidden sidebar toggles.
      navbar_persistent: []
    html_math_renderer: mathml # the default loads MathJax from another host
    myst_heading_anchors: 3
    nb_render_markdown_format: myst
    nb_code_prompt_show: Show code
    nb_code_prompt_hide: Hide code
