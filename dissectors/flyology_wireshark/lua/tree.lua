-- A record's detail tree. Mirrors analysis/dissection/tree.py.

local use = ...
local T, codec, text = use("tables"), use("codec"), use("text")
local protocols = use("protocols")
local F, EVENT_FIELDS, HEADER_LENGTH =
  protocols.fields.flyology, protocols.fields.flyology_event, T.HEADER.size
local floor = math.floor

local tree = {}

local FAILURE = codec.Kind.Failure_Message

-- Looking a method up costs nearly as much as calling it, so each is looked up once.
local add, set_generated, referenced, range, frames, events

-- A tree that is not visible serves filters, colouring rules and columns, which read few fields or none.
local is_visible

local function is_wanted(root, tvb, note, is_event)
  if not add then
    add, set_generated, referenced, range = root.add, root.set_generated, root.referenced, tvb.range
    frames, events = Dissector.get("flyology"), Dissector.get("flyology_event")
  end
  is_visible = root.visible
  return is_visible or note.breach or referenced(root, frames) or (is_event and referenced(root, events))
end

local function add_bytes(branch, field, tvb, offset, size)
  if is_visible or referenced(branch, field) then add(branch, field, range(tvb, offset, size)) end
end

local function add_text(branch, field, tvb, offset, value)
  if is_visible or referenced(branch, field) then
    add(branch, field, range(tvb, offset, #value), text.safe(value))
  end
end

local function add_generated(branch, field, value)
  if is_visible or referenced(branch, field) then set_generated(add(branch, field, value)) end
end

local function add_layout(branch, tvb, layout, offset, available)
  local fields = layout.fields
  for index = 1, #fields do
    local place = fields[index]
    local field, start, size = F[place.name], place.offset, place.size
    if start + size > available then return end
    if is_visible or referenced(branch, field) then add(branch, field, range(tvb, offset + start, size)) end
  end
end

local function duration(seconds)
  local sign = seconds < 0 and -1 or 1
  local whole = floor(sign * seconds + 0.5e-9)
  return NSTime(sign * whole, sign * floor((sign * seconds - whole) * 1e9 + 0.5))
end

function tree.expert(branch, breach)
  branch:add_proto_expert_info(protocols.experts[breach.rule.id], breach.rule.id .. ": " .. breach.message)
end

local function add_note(branch, note)
  add_generated(branch, F.sender, note.sender)
  if note.label.channel > 0 then add_generated(branch, F.channel, note.label.channel) end
  if note.phase then add_generated(branch, F.phase, note.phase) end
  if note.request then
    add_generated(branch, F.request_in, note.request)
    add_generated(branch, F.response_time, duration(note.wait))
  end
  if note.response then add_generated(branch, F.response_in, note.response) end
  if note.breach then
    add_generated(branch, F.rule, note.breach.rule.id)
    add_generated(branch, F.severity, note.breach.rule.severity)
    tree.expert(branch, note.breach)
  end
end

-- The frame lies at `offset` in `tvb`.
function tree.frame(root, tvb, offset, note, frame)
  if not is_wanted(root, tvb, note) then return end
  local branch = add(root, protocols.flyology, range(tvb, offset, frame.size))
  add_layout(branch, tvb, T.HEADER, offset, frame.size)
  add_generated(branch, F.status, frame.status)
  local start, size, layout = offset + HEADER_LENGTH, frame.size - HEADER_LENGTH, T.PAYLOADS[frame.kind]
  if size > 0 then add_bytes(branch, F.payload, tvb, start, size) end
  if layout then
    if size == layout.size then add_layout(branch, tvb, layout, start, size) end
    add_generated(branch, F.payload_status, frame.payload_status)
  elseif frame.kind == FAILURE then
    add_text(branch, F.failure, tvb, start, frame.payload)
  end
  add_note(branch, note)
end

function tree.event(root, tvb, size, note, event)
  if not is_wanted(root, tvb, note, true) then return end
  local branch = add(root, protocols.flyology_event, range(tvb, 0, size))
  if size > 0 then add_bytes(branch, EVENT_FIELDS.version, tvb, 0, 1) end
  if size > 1 then add_bytes(branch, EVENT_FIELDS.type, tvb, 1, 1) end
  local offset = 2
  for _, field in ipairs(event and T.EVENTS[event.type] or {}) do
    if field.size then
      add_bytes(branch, EVENT_FIELDS[field.name], tvb, offset, field.size)
    else
      add_text(branch, EVENT_FIELDS[field.name], tvb, offset + 2, event[field.name])
    end
    offset = offset + (field.size or 2 + #event[field.name])
  end
  add_note(branch, note)
end

return tree
