# `tools/nox -s docs` builds this. The hook chooses the pages and their order.
site_name: zpp
strict: true
use_directory_urls: false # So that the site also works from a folder, without a server.
hooks: [tools/docs_site.py, tools/docs_check.py]

validation:
  links: {not_found: warn, anchors: warn, absolute_links: warn, unrecognized_links: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - toc:
      permalink: true
      # The anchors that a git host gives to headings.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            allow_inspection: false # The source is read and not imported, so torch is not needed.
            docstring_options: {returns_named_value: false, returns_multiple_items: false}
            docstring_section_style: list
            filters: ["!^_", "^__getitem__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
