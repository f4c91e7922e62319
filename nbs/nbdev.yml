project:
  output-dir: _docs

website:
  title: "benchmark-lib"
  site-url: "/"
  description: ""
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
