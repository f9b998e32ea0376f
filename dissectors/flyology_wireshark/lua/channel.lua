-- The rules of frame and channel scope. Mirrors analysis/check/channel.py, which gives the reasons.

local use = ...
local T, codec, text = use("tables"), use("codec"), use("text")
local Kind, Sender, EventType, Carried = codec.Kind, codec.Sender, codec.EventType, codec.Carried
local POSITIONS, KINDS, STATUSES = T.POSITIONS, T.NAMES.Kind, T.NAMES.Status

local PEER_NAMES = { [Sender.Coordinator] = "the coordinator", [Sender.Agent] = "the agent" }
local PROVISION = T.PAYLOADS[Kind.Provision]
local PROOF_FIRST = codec.places(PROVISION).topology_epoch
local PROOF_LAST = PROOF_FIRST + T.PAYLOADS[Kind.Ready_Message].size - 1
local HALF, NONE = 4294967296, {}

local RULES, ONLY = {}, {}
for _, rule in ipairs(T.RULES) do
  RULES[rule.id] = rule
end
for position in ipairs(POSITIONS) do
  ONLY[position] = { position }
end

local function breach(id, message) return { rule = RULES[id], message = message } end

local function sent(id, sender, frame, rest)
  return breach(id, PEER_NAMES[sender] .. " sent " .. KINDS[frame.kind] .. rest)
end

local function has(list, wanted)
  for _, each in ipairs(list) do
    if each == wanted then return true end
  end
end

local function any(list, test)
  for _, each in ipairs(list) do
    if test(each) then return true end
  end
end

local following = {}
local function positions_after(position)
  if not following[position] then
    following[position] = {}
    for _, next_position in pairs(POSITIONS[position].steps) do
      following[position][next_position] = true
      for later in pairs(positions_after(next_position)) do
        following[position][later] = true
      end
    end
  end
  return following[position]
end

local function resume_points(frame)
  return frame.sequence_high == 0 and T.RESUME_POINTS[frame.kind][frame.sequence_low] or NONE
end

local Channel = {}
Channel.__index = Channel

-- `expected` has each sender's next sequence number, false once frames may have been missed. Its upper half
-- is at HIGH + sender.
local HIGH = 2

function Channel.new(recorder, name)
  return setmetatable(
    { recorder = recorder, name = name, positions = ONLY[T.START], expected = { [0] = 1, 1 } },
    Channel
  )
end

function Channel:position() return POSITIONS[self.positions[1]] end

-- The likeliest; nil until a frame places an image that was found running.
function Channel:phase() return self.positions ~= T.ANYWHERE and POSITIONS[self.positions[1]].phase or nil end

local function is_in_doubt(self)
  return not (self.expected[Sender.Coordinator] and self.expected[Sender.Agent])
end

function Channel:is_news(found)
  local rule = found.rule
  self.reported = self.reported or {}
  if self.reported[rule] or (rule.follows and self.tainted) then return false end
  self.reported[rule] = true
  self.tainted = self.tainted or (rule.severity == codec.Severity.error and rule.id ~= "payload.unexpected")
  return true
end

local function test_authority(self, sender, frame)
  if not self.name then
    self.name = frame.name
    if frame.kind ~= Kind.Hello and resume_points(frame) ~= NONE and not self.tainted then
      self.expected = {}
      return breach("capture.late_start", "the capture joins this channel at " .. KINDS[frame.kind])
    end
  elseif frame.name ~= self.name then
    local forged, own = text.authorities[frame.name].whole, text.authorities[self.name].whole
    return sent("authority.mismatch", sender, frame, " as " .. forged .. " on the channel of " .. own)
  end
end

local function test_sequence(self, sender, frame)
  local expected, high, low = self.expected, frame.sequence_high, frame.sequence_low
  local due_high, due_low = expected[HIGH + sender] or 0, expected[sender]
  local next_high = low + 1 == HALF and high + 1 or high
  expected[HIGH + sender], expected[sender] = next_high > 0 and next_high or nil, (low + 1) % HALF
  if not due_low or (low == due_low and high == due_high) then return nil end
  local is_ahead = high > due_high or (high == due_high and low > due_low)
  local rest = " with sequence " .. text.decimal(high, low) .. ", not " .. text.decimal(due_high, due_low)
  return sent(is_ahead and "sequence.gap" or "sequence.repeat", sender, frame, rest)
end

-- Whether any position has a step for this kind.
local function advance(self, kind)
  local before = self.positions
  if #before == 1 then
    local position = POSITIONS[before[1]].steps[kind]
    self.positions = ONLY[position] or before
    return position ~= nil
  end
  local after = {}
  for _, each in ipairs(before) do
    local position = POSITIONS[each].steps[kind]
    if position and not has(after, position) then after[#after + 1] = position end
  end
  self.positions = #after > 0 and after or before
  return #after > 0
end

-- Whether the frame's sequence number gave the channel another place.
local function resume(self, frame, before, has_moved)
  local points = {}
  for _, point in ipairs(resume_points(frame)) do
    if any(before, function(start) return positions_after(start)[point] end) then
      points[#points + 1] = point
    end
  end
  local agrees = any(points, function(point) return has(self.positions, point) end)
  if #points == 0 or (has_moved and agrees and not has(before, T.START)) then return false end
  self.positions = points
  return true
end

local function test_order(self, sender, frame, in_doubt)
  local kind, before = frame.kind, self.positions
  if T.SENDER_OF[kind] ~= sender then
    return sent("sender.wrong", sender, frame, ", which only " .. PEER_NAMES[1 - sender] .. " sends")
  end
  if T.UNUSED_KINDS[kind] then
    if kind == Kind.Shutdown_Message then advance(self, Kind.Drain_Message) end
    return sent("sender.unused_kind", sender, frame, ", which no real coordinator sends")
  end
  local has_moved, start = advance(self, kind), POSITIONS[before[1]]
  if in_doubt or (not has_moved and sender == Sender.Coordinator) then
    if resume(self, frame, before, has_moved) and in_doubt then return nil end
  end
  if not has_moved then
    local kinds = T.AWAITED[start.state][sender]
    local rest = kinds and " where only " .. kinds .. " can come" or " when it was not its turn"
    return sent("order.unexpected", sender, frame, rest)
  end
  if start.rules and start.rules[kind] and #before == 1 then
    return breach(start.rules[kind], "the coordinator sent Drain_Message with a reply still unread")
  end
end

local function test_payload(self, sender, frame)
  local layout, payload, status = T.PAYLOADS[frame.kind], frame.payload, frame.payload_status
  if status ~= codec.Status.Decoded then
    return sent(
      T.PAYLOAD_RULES[status],
      sender,
      frame,
      " with a payload that decodes as " .. STATUSES[status]
    )
  elseif layout == PROVISION then
    self.proof = self.proof or payload:sub(PROOF_FIRST, PROOF_LAST)
  elseif layout.name == "proof" and self.proof and payload ~= self.proof then
    local part = payload:sub(1, 8) == self.proof:sub(1, 8) and "digest" or "epoch"
    return sent("proof.mismatch", sender, frame, " with another " .. part .. " than the one provisioned")
  end
end

local function test_content(self, sender, frame)
  local kind = frame.kind
  if frame.payload_status then return test_payload(self, sender, frame) end
  if kind == Kind.Capability_Ready then
    self.listener_due = true
  elseif kind == Kind.Capability_Adopted and self.listener_due and T.SEES_PROCESSES[self.recorder] then
    return sent("handoff.missing", sender, frame, " before any listener was sent")
  end
  if frame.payload ~= "" and kind ~= Kind.Failure_Message then
    local rest = " with a stray payload of " .. text.counted(#frame.payload, "byte")
    return sent("payload.unexpected", sender, frame, rest)
  end
end

-- The first rule that the frame breaks.
function Channel:frame(sender, frame)
  if not frame.kind then
    self.expected[sender] = false
    local rest = text.counted(frame.size, "byte") .. " that decode as " .. STATUSES[frame.status]
    return breach(T.FRAME_RULES[frame.status], PEER_NAMES[sender] .. " sent " .. rest)
  end
  local identity = test_authority(self, sender, frame)
  local in_doubt = is_in_doubt(self)
  local sequence = test_sequence(self, sender, frame)
  local order = test_order(self, sender, frame, in_doubt or sequence ~= nil)
  local content = test_content(self, sender, frame)
  if identity and identity.rule.id == "capture.late_start" then return order or content or identity end
  if order and order.rule.id == "order.late_reply" then return identity or sequence or content or order end
  return identity or sequence or order or content
end

local function test_handoff(self, sender, handoff)
  local is_due = self.listener_due or not self.name or is_in_doubt(self)
  self.listener_due = false
  if sender == Sender.Agent or not is_due then
    local message = PEER_NAMES[sender] .. " used the capability lane while no listener was awaited"
    return breach("handoff.unexpected", message)
  end
  local problem
  if handoff.descriptors ~= 1 then
    problem = text.counted(handoff.descriptors, "descriptor") .. ", not one"
  elseif handoff.marker ~= T.CAPABILITY_MARKER then
    problem = "the marker 0x" .. text.hex(handoff.marker:sub(1, 8), "%02x") .. ", not the byte F"
  elseif handoff.carried ~= Carried.Unknown and handoff.carried ~= Carried.Listener then
    problem = "a descriptor that is " .. T.NAMES.Carried[handoff.carried]:gsub("_", " "):lower()
  end
  return problem and breach("handoff.invalid", "the coordinator handed over " .. problem)
end

function Channel:event(sender, event)
  if not event then
    return breach("capture.unreadable_event", "this event cannot be read")
  elseif event.type == EventType.Descriptor then
    return test_handoff(self, sender, event)
  elseif event.type == EventType.Exit then
    if event.code ~= 0 and T.DONE[self:position().state] and not is_in_doubt(self) then
      return breach("exit.status", "the image finished its work, then exited with " .. event.code)
    end
  elseif event.type == EventType.Hole then
    self.expected[sender] = false
    local missed = event.length > 0 and text.counted(event.length, "byte") or "bytes"
    return breach(
      "capture.hole",
      missed .. " from " .. PEER_NAMES[sender] .. " missing: " .. text.safe(event.reason)
    )
  elseif event.type == EventType.Running and not self.name then
    self.name, self.positions, self.expected = event.authority, T.ANYWHERE, {}
  end
end

return Channel
