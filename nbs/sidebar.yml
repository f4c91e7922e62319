website:
  sidebar:
    contents:
      - index.ipynb
      - section: Manual
        contents:
          - docs/measuring.md
          - docs/diagnosing.md
          - docs/comparing.md
          - docs/studies.md
          - docs/real-data.md
          - docs/deciding.md
          - docs/pipelines.md
          - docs/shipping.md
          - docs/training.md
          - docs/large-models.md
          - docs/serving.md
          - docs/revisions.md
          - docs/sweeps.md
          - docs/command-line.md
          - docs/files.md
          - docs/glossary.md
          - docs/method.md
          - docs/isolation.md
          - docs/figures.md
          - docs/hardware.md
          - docs/architecture.md
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Reference
        contents:
          - auto: questions
          - auto: gate
          - auto: workloads
          - auto: runtimes
          - auto: shipping
          - auto: "[0-9]*.ipynb"
      - section: Internals
        contents:
          - auto: base
          - auto: data
          - auto: views
          - auto: model
          - auto: devices
          - auto: sensors
          - auto: step
          - auto: ops
          - auto: profilers
          - auto: engine
          - auto: cli
