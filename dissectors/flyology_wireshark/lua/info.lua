-- A record's columns in the packet list. Mirrors analysis/dissection/summary.py.

local use = ...
local T, codec, text = use("tables"), use("codec"), use("text")
local Kind, EventType, NAMES = codec.Kind, codec.EventType, T.NAMES

local info = {}

local ROLE_AT = codec.places(T.PAYLOADS[Kind.Provision]).role
local ID_PREFIXES = { coordinator = " ", upgrade = "/", candidate = "/" }

local function tail(note)
  local phase, breach = note.phase, note.breach
  local words = phase and " [" .. NAMES.Phase[phase] .. "]" or ""
  return breach and words .. " [" .. NAMES.Severity[breach.rule.severity] .. ": " .. breach.rule.id .. "]"
    or words
end

local function detail(frame)
  local kind, payload = frame.kind, frame.payload
  if kind == Kind.Failure_Message then return " " .. text.quoted(payload) end
  if not frame.payload_status or #payload ~= T.PAYLOADS[kind].size then return "" end
  local role = kind == Kind.Provision and NAMES.Role[payload:byte(ROLE_AT)]
  local result = kind == Kind.Compensation_Message and NAMES.Compensation[payload:byte(1)]
  return role and " role=" .. role or result and " " .. result or ""
end

function info.of_frame(note, frame)
  if not frame.kind then return NAMES.Status[frame.status] .. " length=" .. frame.size .. tail(note) end
  local authority = text.authorities[frame.name].whole
  local sequence = text.decimal(frame.sequence_high, frame.sequence_low)
  return NAMES.Kind[frame.kind] .. " " .. authority .. " seq=" .. sequence .. detail(frame) .. tail(note)
end

function info.of_event(note, event)
  if not event then return "Unreadable event" .. tail(note) end
  local words = NAMES.EventType[event.type]
  for _, field in ipairs(T.EVENTS[event.type]) do
    local name, value = field.name, event[field.name]
    if ID_PREFIXES[name] then
      words = words .. ID_PREFIXES[name] .. value
    elseif not field.size then
      words = value == "" and words or words .. " " .. name .. "=" .. text.quoted(value)
    elseif value ~= 0 or not field.is_quiet then
      words = words .. " " .. name .. "=" .. (field.names and NAMES[field.names][value] or value)
    end
  end
  return words .. tail(note)
end

-- The source and the destination.
function info.peers(note, event)
  local label = note.label
  if event and event.type == EventType.Call then return "operator", label.coordinator end
  if event and event.type == EventType.Return then return label.coordinator, "operator" end
  if note.sender == codec.Sender.Agent then return label.image, label.coordinator end
  return label.coordinator, label.image
end

return info
