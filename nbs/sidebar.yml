website:
  sidebar:
    contents:
      - index.ipynb
      - section: Manual
        contents: docs/*.md
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Source
        contents:
          - auto: "[0-9]*.ipynb"
          - auto: workloads
          - auto: backends
          - auto: sensors
          - auto: profilers
          - auto: execution
          - auto: sweeps
          - auto: reporting
          - auto: cli
