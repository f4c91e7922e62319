website:
  sidebar:
    contents:
      - index.ipynb
      - section: Manual
        contents: docs/*.md
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Reference
        contents:
          - auto: api
          - auto: results
          - auto: workloads
          - auto: backends
          - auto: "[0-9]*.ipynb"
      - section: Internals
        contents:
          - auto: base
          - auto: records
          - auto: files
          - auto: views
          - auto: model
          - auto: devices
          - auto: sensors
          - auto: recipes
          - auto: profilers
          - auto: jobs
          - auto: isolation
          - auto: cli
