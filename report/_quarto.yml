project:
  render: [index.qmd]
number-sections: true # without it, a @sec- reference fails the Typst build
callout-icon: false
bibliography: references.bib
citeproc: true # the same author-year citations in both formats
link-citations: true
filters: [filters.lua]
format:
  html:
    embed-resources: true
    html-math-method: mathml # MathJax would load from the network
    toc: true
    toc-depth: 2
    toc-title: Contents
    grid: { body-width: 760px }
    format-links: false # it would call the PDF "Typst"
    other-links-title: Also
    other-links:
      - { text: PDF, href: index.pdf, icon: file-pdf }
      - { text: Notebooks, href: notebooks.html, icon: journal-code }
    include-before-body: menu.html
    include-after-body: pages.html
    css: [style.css, tables.css]
  typst:
    papersize: a4
    margin: { x: 2.4cm, y: 1.7cm }
    fontsize: 10pt
    include-in-header: style.typ
