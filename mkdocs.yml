site_name: lightning-selective
strict: true
use_directory_urls: false # so that the site opens from disk
theme: {name: readthedocs, highlightjs: false}
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
nav:
  - Start: index.md
  - How to: [callback.md, loops.md, answers.md, groups.md, finding.md, repair.md, decisions.md, triage.md, shipping.md, audit.md, recipes.md]
  - Reference: [curves.md, api.md, keys.md, support.md, performance.md, formats.md, changelog.md]
  - development.md
hooks: [docs/theme/hooks.py]
exclude_docs: theme/*.py
extra_css: [theme/site.css, theme/code.css]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 80
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]
