project:
  type: website
  output-dir: _docs
  render: ["**/*.ipynb", "docs/*.md", papers/README.md]

format:
  html:
    toc: true
    html-math-method: mathml  # needs no network
    grid:
      body-width: 1000px
    include-in-header:
      text: <style>mi[mathvariant="normal"] { padding-inline:0.1em } p, li { max-width:50em } pre code { font-size:0.86em }</style>

website:
  title: clipartt_nb
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Tutorial
        contents:
          - methods/02_zero_shot.ipynb
          - guide/01_shift.ipynb
          - methods/03_tent.ipynb
          - methods/05_clipartt.ipynb
          - theory/01_laplacian.ipynb
          - methods/07_caches.ipynb
          - methods/08_tda.ipynb
          - methods/09_taea.ipynb
          - guide/02_failures.ipynb
          - methods/18_auto.ipynb
          - speed/01_plain.ipynb
          - guide/03_reproducing.ipynb
          - guide/04_your_own_method.ipynb
      - section: Manual
        contents:
          - reference.ipynb
          - docs/classify.md
          - docs/python.md
          - docs/commands.md
          - docs/data.md
          - docs/results.md
          - docs/results-taea.md
          - docs/results-auto.md
          - docs/speed.md
          - papers/README.md
          - docs/development.md
      - section: Other notebooks
        contents:
          - section: Baselines
            contents:
              - methods/01_protocol.ipynb
              - methods/04_lame.ipynb
              - methods/06_streams.ipynb
              - auto: methods/1[0-7]*.ipynb
              - methods/20_registry.ipynb
          - section: CLIP
            contents: clip/*.ipynb
          - section: Data
            contents: data/*.ipynb
          - section: Engine
            contents: engine/*.ipynb
          - section: Runs
            contents: runs/*.ipynb
          - section: Reports
            contents: report/*.ipynb
          - section: Reproducing many tables
            contents: sweep/*.ipynb
          - section: Tables
            contents: tables/*.ipynb
          - section: Your own folder
            contents: folder/*.ipynb
          - section: Front doors and plumbing
            contents:
              - auto: "[09]*.ipynb"
              - auto: speed/0[2-7]*.ipynb
