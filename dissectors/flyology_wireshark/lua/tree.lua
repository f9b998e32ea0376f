-- A record's detail tree. Mirrors analysis/dissection/tree.py.

local use = ...
local T, codec, text = use("tables"), use("codec"), use("text")
local protocols = use("protocols")
local F, EVENT_FIELDS, HEADER_LENGTH = protocols.fields.flyology, protocols.fields.flyology_event, T.HEADER.size
local floor = math.floor

local tree = {}

-- Looking a method up costs nearly as much as calling it, so each is looked up once.
local add, set_generated, referenced, range, frames, events

-- Whether anything reads our fields: printing summary lines does not.
local function is_wanted(root, tvb, note, is_event)
  if not add then
    add, set_generated, referenced, range = root.add, root.set_generated, root.referenced, tvb.range
    frames, events = Dissector.get("flyology"), Dissector.get("flyology_event")
  end
  return referenced(root, frames) or note.breach or (is_event and referenced(root, events))
end

local function add_layout(branch, tvb, layout, offset, size)
  local fields = layout.fields
  for index = 1, #fields do
    local field = fields[index]
    if field.offset + field.size > size then return end
    add(branch, F[field.name], range(tvb, offset + field.offset, field.size))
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

local function add_notes(branch, note)
  local phase, request, response, breach = note.phase, note.request, note.response, note.breach
  set_generated(add(branch, F.sender, note.sender))
  if phase then
    set_generated(add(branch, F.channel, note.label.channel))
    set_generated(add(branch, F.phase, phase))
  end
  if request then
    set_generated(add(branch, F.request_in, request))
    set_generated(add(branch, F.response_time, duration(note.wait)))
  end
  if response then set_generated(add(branch, F.response_in, response)) end
  if breach then
    set_generated(add(branch, F.rule, breach.rule.id))
    set_generated(add(branch, F.severity, breach.rule.severity))
    tree.expert(branch, breach)
  end
end

-- The frame lies at `offset` in `tvb`.
function tree.frame(root, tvb, offset, note, frame)
  if not is_wanted(root, tvb, note) then return end
  local branch = add(root, protocols.flyology, range(tvb, offset, frame.size))
  add_layout(branch, tvb, T.HEADER, offset, frame.size)
  set_generated(add(branch, F.status, frame.status))
  local payload_size, layout = frame.size - HEADER_LENGTH, T.PAYLOADS[frame.kind]
  if payload_size > 0 then add(branch, F.payload, range(tvb, offset + HEADER_LENGTH, payload_size)) end
  if layout then
    if payload_size == layout.size then add_layout(branch, tvb, layout, offset + HEADER_LENGTH, payload_size) end
    set_generated(add(branch, F.payload_status, frame.payload_status))
  elseif frame.kind == codec.Kind.Failure_Message then
    add(branch, F.failure, range(tvb, offset + HEADER_LENGTH, payload_size), text.safe(frame.payload))
  end
  add_notes(branch, note)
end

function tree.event(root, tvb, size, note, event)
  if not is_wanted(root, tvb, note, true) then return end
  local branch = add(root, protocols.flyology_event, range(tvb, 0, size))
  if size > 0 then add(branch, EVENT_FIELDS.version, range(tvb, 0, 1)) end
  if size > 1 then add(branch, EVENT_FIELDS.type, range(tvb, 1, 1)) end
  local offset = 2
  for _, field in ipairs(event and T.EVENTS[event.type] or {}) do
    if field.size then
      add(branch, EVENT_FIELDS[field.name], range(tvb, offset, field.size))
      offset = offset + field.size
    else
      local value = event[field.name]
      add(branch, EVENT_FIELDS[field.name], range(tvb, offset + 2, #value), text.safe(value))
      offset = offset + 2 + #value
    end
  end
  add_notes(branch, note)
end

return tree
