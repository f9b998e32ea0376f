-- A record's columns in the packet list. Mirrors analysis/dissection/summary.py.

local use = ...
local T, codec, text, tracker = use("tables"), use("codec"), use("text"), use("tracker")
local Kind, EventType, NAMES = codec.Kind, codec.EventType, T.NAMES

local info = {}

local ROLE_AT = codec.places(T.PAYLOADS[Kind.Provision]).role
local ID_PREFIXES = { coordinator = " ", upgrade = "/", candidate = "/" }
local NO_NAME = string.rep("\0", 24)

-- Few authorities are in use at a time, so their texts are kept until the next garbage collection.
local named = setmetatable({}, {
  __mode = "v",
  __index = function(cache, name)
    local coordinator, upgrade, candidate = text.ids(name)
    local texts = {
      authority = " " .. coordinator .. "/" .. upgrade .. "/" .. candidate .. " seq=",
      coordinator = coordinator == "0" and "coordinator" or "coordinator " .. coordinator,
      image = candidate == "0" and "image" or "image " .. candidate,
    }
    cache[name] = texts
    return texts
  end,
})

local function tail(slot)
  local phase, breach = tracker.phases[slot], tracker.breaches[slot]
  local words = phase and " [" .. NAMES.Phase[phase] .. "]" or ""
  return breach and words .. " [" .. NAMES.Severity[breach.rule.severity] .. ": " .. breach.rule.id .. "]" or words
end

local function detail(frame)
  local kind, payload = frame.kind, frame.payload
  if kind == Kind.Failure_Message then return " " .. text.quoted(payload) end
  if not frame.payload_status or #payload ~= T.PAYLOADS[kind].size then return "" end
  local role = kind == Kind.Provision and NAMES.Role[payload:byte(ROLE_AT)]
  local result = kind == Kind.Compensation_Message and NAMES.Compensation[payload:byte(1)]
  return role and " role=" .. role or result and " " .. result or ""
end

function info.of_frame(slot, frame)
  if not frame.kind then return NAMES.Status[frame.status] .. " length=" .. frame.size .. tail(slot) end
  local sequence = text.decimal(frame.sequence_high, frame.sequence_low)
  return NAMES.Kind[frame.kind] .. named[frame.name].authority .. sequence .. detail(frame) .. tail(slot)
end

function info.of_event(slot, event)
  if not event then return "Unreadable event" .. tail(slot) end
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
  return words .. tail(slot)
end

-- The source and the destination.
function info.peers(slot, sender, event)
  local texts = named[tracker.labels[slot].name or NO_NAME]
  if event and event.type == EventType.Call then return "operator", texts.coordinator end
  if event and event.type == EventType.Return then return texts.coordinator, "operator" end
  if sender == codec.Sender.Agent then return texts.image, texts.coordinator end
  return texts.coordinator, texts.image
end

return info
