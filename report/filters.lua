-- What differs between the page and the PDF, and cannot be said in a style sheet.

local function typst(code) return pandoc.RawBlock("typst", code) end

-- Typst reads `--`, `...`, `-1` and quotes in markup as shorthands. In a string it leaves them be.
local function literal(word)
  if word.text:find("[%-%.'\"~]") or word.text:find("’") then
    return pandoc.RawInline("typst", '#"' .. word.text:gsub('[\\"]', "\\%0") .. '";')
  end
end

local function tiles_as_grid(div)
  if not div.classes:includes("tiles") then return end
  local blocks = pandoc.Blocks({ typst("#tiles(") })
  for _, item in ipairs(div.content[1].content) do
    blocks:extend({ typst("["), table.unpack(item) })
    blocks:insert(typst("],"))
  end
  blocks:insert(typst(")"))
  return blocks
end

-- Each cell gets its heading, which it shows if the table is too wide and becomes cards.
local function label_cells(grid)
  if #grid.head.rows == 0 then return end
  for column, heading in ipairs(grid.head.rows[1].cells) do
    for _, row in ipairs(grid.bodies[1] and grid.bodies[1].body or {}) do
      row.cells[column].attributes["data-heading"] = pandoc.utils.stringify(heading.contents)
    end
  end
  return grid
end

-- A command that is split over two pages cannot be copied.
local function unbroken(code)
  return { typst("#block(breakable: false)["), code, typst("]") }
end

local function for_typst(document)
  -- The blocks only: the metadata's words include the names of files.
  document.blocks = document.blocks:walk({ CodeBlock = unbroken, Div = tiles_as_grid, Str = literal })
  return document
end

if FORMAT == "typst" then return { { Pandoc = for_typst } } end
return { { Table = label_cells } }
