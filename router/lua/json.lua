-- Reads JSON in place, and edits it without touching the rest. Envoy's Lua has no library for either.
-- A value is the span of its text. On text that is no JSON, these give nonsense but always end.

local Json = {}
Json.__index = Json
local QUOTE, BACKSLASH, BRACE, BRACKET = 34, 92, 123, 91

local function closing_quote(text, at)
  repeat
    at = text:find('"', at + 1, true)
    if not at then return #text end
    local before = at - 1
    while text:byte(before) == BACKSLASH do before = before - 1 end
  until (at - before) % 2 == 1 -- after an even number of backslashes
  return at
end

-- Also gives how deeply it is nested.
local function closing_bracket(text, at)
  local depth, deepest = 0, 0
  while at do
    local sign = text:byte(at)
    if sign == QUOTE then
      at = closing_quote(text, at)
    else
      depth = depth + ((sign == BRACE or sign == BRACKET) and 1 or -1)
      if depth > deepest then deepest = depth end
      if depth == 0 then return at, deepest end
    end
    at = text:find('[%[%]{}"]', at + 1)
  end
  return #text, deepest
end

function Json.at(text, from)
  local first = text:find("%S", from)
  if not first then return nil end
  local sign, last, depth = text:byte(first), nil, 0
  if sign == QUOTE then
    last = closing_quote(text, first)
  elseif sign == BRACE or sign == BRACKET then
    last, depth = closing_bracket(text, first)
  else
    last = (text:find("[%s,%]}]", first + 1) or #text + 1) - 1
  end
  return setmetatable({ text = text, first = first, last = last, sign = sign, depth = depth }, Json)
end

function Json:raw() return self.text:sub(self.first, self.last) end
function Json:is_object() return self.sign == BRACE end
function Json:is(literal) return self.last - self.first + 1 == #literal and self:raw() == literal end
function Json:number() return self.last - self.first < 40 and tonumber(self:raw()) or nil end
function Json:is_empty() return self:is('""') or self.text:find("^[%[{]%s*[%]}]", self.first) ~= nil end

-- A name or a word, with the escapes of ASCII undone, since "\u0061" is "a" to the frontend.
function Json:word()
  if self.sign ~= QUOTE then return nil end
  local word = self.text:sub(self.first + 1, math.min(self.last - 1, self.first + 400))
  return (word:gsub("\\u00([0-7]%x)", function(code) return string.char(tonumber(code, 16)) end))
end

-- Of a string, in code points.
function Json:length()
  local plain = self:raw():gsub("\\\\", "x"):gsub("\\u[dD][c-fC-F]%x%x", ""):gsub("\\u%x%x%x%x", "x"):gsub("\\.", "x")
  return select(2, plain:gsub("[^\128-\191]", "")) - 2
end

-- An array's items, or an object's keys and values in turn.
local function children(parent)
  local at = not parent:is_empty() and parent.first + 1
  return function()
    local child = at and at < parent.last and Json.at(parent.text, at)
    if not child then return nil end
    local _, separator = parent.text:find("^%s*[,:]", child.last + 1)
    at = separator and separator + 1
    return child
  end
end

local function nothing() end

function Json:items() return self.sign == BRACKET and children(self) or nothing end

-- Gives each member's name, its value, and its key as it is written.
function Json:members()
  local following = self.sign == BRACE and children(self) or nothing
  return function()
    local key, value = following(), following()
    if value then return key:word() or "", value, key end
  end
end

function Json:get(wanted)
  for name, value in self:members() do
    if name == wanted then return value end
  end
end

function Json:word_of(name)
  local value = self:get(name)
  return value and value:word()
end

-- Each edit is { first, last, new text }. None may overlap another.
function Json.edited(text, edits)
  table.sort(edits, function(one, other) return one[1] < other[1] end)
  local parts, at = {}, 1
  for _, edit in ipairs(edits) do
    parts[#parts + 1] = text:sub(at, edit[1] - 1)
    parts[#parts + 1] = edit[3]
    at = edit[2] + 1
  end
  parts[#parts + 1] = text:sub(at)
  return table.concat(parts)
end

function Json:replaced(raw) return { self.first, self.last, raw } end
