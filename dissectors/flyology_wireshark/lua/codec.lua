-- Frames and events out of bytes. Mirrors protocol/frame.py, protocol/payloads.py and capture/events.py.

local use = ...
local T, text = use("tables"), use("text")
local byte, sub, find, unsigned, halves = string.byte, string.sub, string.find, text.unsigned, text.halves

local codec = {}

-- codec.Kind.Hello is 1, and so on for every enumeration.
for enumeration, names in pairs(T.NAMES) do
  codec[enumeration] = {}
  for value, name in pairs(names) do
    codec[enumeration][name] = value
  end
end

-- Where each field of a layout begins in a string.
function codec.places(layout)
  local places = {}
  for _, field in ipairs(layout.fields) do
    places[field.name] = field.offset + 1
  end
  return places
end

local Status, HEADER, HEADER_LENGTH, AT = codec.Status, T.HEADER, T.HEADER.size, codec.places(T.HEADER)
local DECODED, NAME_LENGTH, PREFIX_LENGTH = Status.Decoded, 24, 2

local function fails(test, data)
  if test.must_be then return sub(data, test.first, test.last) ~= test.must_be end
  if test.must_not_be then return sub(data, test.first, test.last) == test.must_not_be end
  local value = unsigned(data, test.first, test.last)
  return value < test.low or value > test.high
end

local function status_of(layout, data)
  local tests = layout.tests
  for index = 1, #tests do
    if fails(tests[index], data) then return tests[index].status end
  end
  return DECODED
end

-- A header with one fault at most: a faulty peer's, but hardly another protocol's.
function codec.resembles_header(data)
  if #data < HEADER_LENGTH then return false end
  local faults = 0
  for _, test in ipairs(HEADER.tests) do
    if fails(test, data) then faults = faults + 1 end
    if faults > 1 then return false end
  end
  return true
end

function codec.declared_length(header) return HEADER_LENGTH + unsigned(header, AT.length, AT.length + 1) end

-- Who sends the kind that these bytes name, whether or not they decode.
function codec.sender_of(data) return T.SENDER_OF[byte(data, AT.kind) or 0] or codec.Sender.Coordinator end

local NAME_FIRST, NAME_LAST = AT.coordinator, AT.coordinator + NAME_LENGTH - 1
local ZERO_ID, REMEMBERED_SEQUENCES = string.rep("\0", 8), 16
local shapes = {} -- of the usual valid headers, by their bytes around the authority

local function shape_of(data, around)
  local status = #data < HEADER_LENGTH and Status.Need_More_Data or status_of(HEADER, data)
  if status ~= DECODED then return nil, status end
  local kind, high, low = byte(data, AT.kind), halves(data, AT.sequence)
  local size, layout = codec.declared_length(data), T.PAYLOADS[kind]
  local shape = { status = DECODED, kind = kind, sequence_high = high, sequence_low = low, size = size }
  local is_usual = size == HEADER_LENGTH + (layout and layout.size or 0)
  if is_usual and high == 0 and low < REMEMBERED_SEQUENCES then shapes[around] = shape end
  return shape
end

-- A frame that does not decode has only `size` and `status`. `name` is the authority's bytes.
-- Making a table costs more than decoding, so the next frame of the same shape takes this one over.
function codec.frame(data)
  local size, name = #data, sub(data, NAME_FIRST, NAME_LAST)
  local around = sub(data, 1, NAME_FIRST - 1) .. sub(data, NAME_LAST + 1, HEADER_LENGTH)
  local shape, status = shapes[around], nil
  if not shape or find(name, ZERO_ID, 1, true) then
    shape, status = shape_of(data, around)
  end
  if not shape or shape.size ~= size then
    return {
      size = size,
      status = status or size > shape.size and Status.Wrong_Length or Status.Need_More_Data,
    }
  end
  local layout, payload = T.PAYLOADS[shape.kind], size > HEADER_LENGTH and sub(data, HEADER_LENGTH + 1) or ""
  if payload ~= shape.payload then
    shape.payload = payload
    shape.payload_status = layout
      and (#payload == layout.size and status_of(layout, payload) or Status.Wrong_Length)
  end
  shape.name = name
  return shape
end

local function decode_event(data)
  local version, event_type = byte(data, 1, PREFIX_LENGTH)
  local fields = version == T.FORMAT_VERSION and event_type and T.EVENTS[event_type]
  if not fields then return nil end
  local event, last = { type = event_type }, PREFIX_LENGTH
  for _, field in ipairs(fields) do
    local first, size = last + 1, field.size
    last = last + (size or 2)
    if last > #data then return nil end
    local value = size == 8 and text.decimal(halves(data, first)) or unsigned(data, first, last)
    if field.allowed and not field.allowed[value] then return nil end
    if not size then
      value, last = sub(data, last + 1, last + value), last + value
    end
    event[field.name] = value
  end
  event.authority = event.coordinator and codec.name_in_event(data)
  return last == #data and event or nil
end

local recent_events = setmetatable({}, { __mode = "v" })

-- Its fields by name, 64-bit ones as decimal text; nil for an event that cannot be read.
function codec.event(data)
  local event = recent_events[data] or decode_event(data)
  recent_events[data] = event
  return event
end

function codec.name_in_event(data)
  return #data >= PREFIX_LENGTH + NAME_LENGTH and sub(data, PREFIX_LENGTH + 1, PREFIX_LENGTH + NAME_LENGTH)
    or nil
end

function codec.encode_hole(length, reason)
  local hex = string.format("%02x%02x%08x%04x", T.FORMAT_VERSION, codec.EventType.Hole, length, #reason)
  return ByteArray.new(hex):raw() .. reason
end

return codec
