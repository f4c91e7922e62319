project:
  type: website
  output-dir: _docs

format:
  html:
    theme:
      light: cosmo
      dark: darkly
    toc: true
    code-overflow: wrap

website:
  title: benchmark_lib
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [sidebar.yml]
