-- Bytes from the wire as numbers, and as text that is safe to show.

local use = ...
local T = use("tables")
local byte, format, floor = string.byte, string.format, math.floor

local text = {}

-- Big-endian, and exact up to four bytes.
function text.unsigned(data, first, last)
  local value = 0
  for at = first, last do
    value = value * 256 + byte(data, at)
  end
  return value
end

-- A 64-bit value is kept as two halves, since Lua 5.2 has only doubles.
function text.halves(data, first)
  local a, b, c, d, e, f, g, h = byte(data, first, first + 7)
  return ((a * 256 + b) * 256 + c) * 256 + d, ((e * 256 + f) * 256 + g) * 256 + h
end

function text.decimal(high, low)
  if high == 0 and low < 0x80000000 then return format("%d", low) end -- %d has 32 bits on Windows
  local rest = high % 1000000 * 4294967296 + low
  local millions = floor(high / 1000000) * 4294967296 + floor(rest / 1000000)
  return format("%.0f%06d", millions, rest % 1000000)
end

function text.counted(count, noun)
  local digits = format("%.0f", count):reverse():gsub("%d%d%d", "%0,")
  return digits:reverse():gsub("^,", "") .. " " .. noun .. (count == 1 and "" or "s")
end

function text.hex(bytes, template)
  return (bytes:gsub(".", function(each) return format(template, byte(each)) end))
end

local function hex_escapes(bytes) return text.hex(bytes, "\\x%02x") end

local SHORT_ESCAPES = { [9] = "\\t", [10] = "\\n", [13] = "\\r" }
local LEAD_BITS, SMALLEST_CODES = { 0, 0xC0, 0xE0, 0xF0 }, { 0, 0x80, 0x800, 0x10000 } -- by size in UTF-8

local function character(bytes, code)
  for _, range in ipairs(T.ESCAPED_RANGES) do
    if range[1] <= code and code <= range[2] then
      return SHORT_ESCAPES[code]
        or format(code < 0x100 and "\\x%02x" or code < 0x10000 and "\\u%04x" or "\\U%08x", code)
    end
  end
  return bytes
end

-- `run` is one byte, and the continuation bytes after it.
local function escaped_run(run)
  local lead = byte(run)
  local size = lead < 0x80 and 1 or lead >= 0xF0 and 4 or lead >= 0xE0 and 3 or lead >= 0xC0 and 2
  if not size or size > #run then return hex_escapes(run) end
  local code = lead - LEAD_BITS[size]
  for at = 2, size do
    code = code * 64 + byte(run, at) - 0x80
  end
  if code < SMALLEST_CODES[size] or code > 0x10FFFF or (0xD800 <= code and code <= 0xDFFF) then
    return hex_escapes(run)
  end
  return character(run:sub(1, size), code) .. hex_escapes(run:sub(size + 1))
end

-- As field_text in Python.
function text.safe(data) return (data:gsub("[^ -~][\128-\191]*", escaped_run)) end

function text.quoted(data)
  return '"' .. text.safe(data:sub(1, T.INFO_TEXT_BYTES)) .. (#data > T.INFO_TEXT_BYTES and '"...' or '"')
end

-- An authority's texts, by its 24 bytes. Few are in use at a time, so the garbage collector may drop them.
text.authorities = setmetatable({}, {
  __mode = "v",
  __index = function(cache, name)
    local decimal, halves = text.decimal, text.halves
    local coordinator, candidate = decimal(halves(name, 1)), decimal(halves(name, 17))
    local whole = coordinator .. "/" .. decimal(halves(name, 9)) .. "/" .. candidate
    local texts = { coordinator = coordinator, candidate = candidate, whole = whole }
    cache[name] = texts
    return texts
  end,
})

-- A channel's number and the names of its ends. An id that is not known is "0".
function text.label(channel, coordinator, candidate)
  return {
    channel = channel,
    coordinator = coordinator == "0" and "coordinator" or "coordinator " .. coordinator,
    image = candidate == "0" and "image" or "image " .. candidate,
    line = format("%d %s %s", channel, coordinator, candidate),
  }
end

return text
