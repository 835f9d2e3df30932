#let blue = rgb("#0068a3")
#show link: set text(fill: blue)
#show figure: set block(width: 100%)
// Only a long table may go on over the page.
#show figure.where(kind: "quarto-float-tbl"): it => context {
  set block(breakable: measure(it.body, width: 16cm).height > 6cm)
  it
}
#show figure.caption: set text(size: 8.8pt)
#show figure.caption: caption => block(width: 100%, sticky: caption.position == top, align(left, caption))
#show figure: set block(above: 1.4em, below: 1.4em)
#set image(width: 11.6cm)
#show table: set text(size: 8.6pt, hyphenate: false)
#show table: set par(justify: false)
#set table(inset: (x: 5pt, y: 3.5pt), fill: (_, y) => if calc.odd(y) { luma(246) })
#show table.cell.where(y: 0): strong
// A long label wraps between its letters' boxes, which adds nothing to the text that is copied.
#show regex("[!-~]{30,}"): word => word.text.clusters().map(box).join()
#show raw.where(block: true): set text(size: 8pt)

#let tiles(..items) = {
  set text(size: 8.8pt, hyphenate: false)
  set par(justify: false)
  show strong: figure => block(below: 0.7em, text(size: 13pt, figure))
  set grid.cell(breakable: false)
  grid(columns: (1fr,) * items.pos().len(), gutter: 6pt, inset: 7pt, fill: rgb("#f2f6f9"), stroke: (top: 1.5pt + blue), ..items)
}
