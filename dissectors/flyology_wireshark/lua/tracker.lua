-- Follow every channel, and note for each record its phase, its request and its finding.
-- Mirrors tracker.py, moves.py and lanes.py in analysis/dissection.

local use = ...
local T, codec, Channel = use("tables"), use("codec"), use("channel")
local Kind, Sender, State, Phase, EventType = codec.Kind, codec.Sender, codec.State, codec.Phase, codec.EventType
local COMPLETED, ROLLBACK, NONE = Phase.Completed, Phase.Rollback_Required, {}

-- Notes are columns, by slot: a table for each record would double the memory. A slot is the packet's number,
-- plus a fraction for the later frames of a TCP segment.
local tracker = {}
local lanes, serving, count

-- With `keep_responses`, requests still know their replies when the capture is followed again.
function tracker.reset(keep_responses)
  lanes, serving, count = {}, {}, 0
  tracker.labels, tracker.phases, tracker.requests, tracker.waits, tracker.breaches = {}, {}, {}, {}, {}
  tracker.responses = keep_responses and tracker.responses or {}
end

local function begin(route, name, spawned)
  count = count + 1
  local lane = { channel = Channel.new(route.recorder, name), label = { number = count, name = name } }
  lane.spawned, lanes[route.key] = spawned, lane
  return lane
end

local function state_of(lane)
  return lane.channel:position().state
end

local function is_replaced_by_hello(lane, name)
  local own, state = lane.channel.name, state_of(lane)
  if not own or (lane.spawned and state == State.Spawned) then return false end
  return lane.gone or T.DONE[state] or not (lane.spawned or name == own)
end

-- Lua's own `<` on strings follows the locale.
local function precedes(name, other)
  for at = 1, #name do
    if name:byte(at) ~= other:byte(at) then return name:byte(at) < other:byte(at) end
  end
  return false
end

-- Gives the image that serves from now on.
local function promote(lane, previous)
  lane.promoted = true
  local is_active = state_of(lane) == State.Active
  local is_serving = previous and state_of(previous) == State.Active and not previous.gone
  if is_active and is_serving and precedes(previous.channel.name, lane.channel.name) then
    previous.successor = lane
  else
    lane.outcome = lane.outcome or COMPLETED
  end
  return is_active and lane or previous
end

local function move_after_promotion(lane)
  local state, successor = state_of(lane), lane.successor
  if state == State.Active then return end
  lane.outcome = lane.outcome or ROLLBACK
  if successor and state ~= State.Draining then
    successor.outcome = successor.outcome or (state == State.Drained and COMPLETED or ROLLBACK)
  end
end

local function finish(lane, sender, event)
  local by_itself, is_unclean = sender == Sender.Agent, false
  if event.type == EventType.Exit then
    by_itself, is_unclean = event.killer == codec.Killer.Other, event.code ~= 0 or event.signal ~= 0
  elseif event.how == codec.Closing.Process_Ended then
    lane.successor = nil
  end
  local position, successor = lane.channel:position(), lane.successor
  if successor and position.state ~= State.Drained then
    successor.outcome = successor.outcome or ROLLBACK
  elseif successor and is_unclean and not lane.gone then
    successor.outcome = ROLLBACK
  end
  if by_itself and not (lane.gone or lane.outcome or T.DONE[position.state] or T.TERMINAL[position.phase]) then
    lane.outcome = T.PHASE_AFTER_FAILURE[position.phase]
  end
  lane.gone = true
end

local function note(slot, route, lane, breach, is_ending)
  local channel = lane.channel
  local phase = channel:position().phase
  if phase == Phase.Draining_Previous and not is_ending then
    if lane.promoted then
      move_after_promotion(lane)
    else
      local coordinator = route.origin .. channel.name:sub(1, 8)
      serving[coordinator] = promote(lane, serving[coordinator])
    end
  end
  if lane.label.name ~= channel.name then lane.label = { number = lane.label.number, name = channel.name } end
  tracker.labels[slot], tracker.phases[slot] = lane.label, lane.outcome or phase
  if breach and channel:is_news(breach) then tracker.breaches[slot] = breach end
end

local function link(slot, time, lane, sender, kind)
  if sender == Sender.Coordinator then
    local reused = lane.earlier or {}
    reused.kind, reused.slot, reused.time = kind, slot, time
    lane.earlier, lane.latest = lane.latest, reused
  elseif not (kind == Kind.Failure_Message and T.IDLE[state_of(lane)]) then
    local answers, latest, earlier = T.ANSWERS[kind] or NONE, lane.latest, lane.earlier
    local request = latest and answers[latest.kind] and latest or earlier and answers[earlier.kind] and earlier
    if request then
      tracker.requests[slot], tracker.waits[slot] = request.slot, time - request.time
      tracker.responses[request.slot] = tracker.responses[request.slot] or slot
    end
  end
end

function tracker.opens_channel(frame)
  return frame.kind == Kind.Hello and frame.sequence_low == 1 and frame.sequence_high == 0
end

-- A `route` is a channel's `key`, the `origin` that stands for its coordinator, and its `recorder`.
function tracker.frame(slot, time, route, sender, frame)
  local lane = lanes[route.key]
  local hello = sender == Sender.Coordinator and tracker.opens_channel(frame) and frame.name or nil
  if not lane or (hello and is_replaced_by_hello(lane, hello)) then lane = begin(route, hello, false) end
  if frame.kind then link(slot, time, lane, sender, frame.kind) end
  note(slot, route, lane, lane.channel:frame(sender, frame))
end

function tracker.event(slot, route, sender, event)
  local event_type = event and event.type
  if event_type == EventType.Call or event_type == EventType.Return then
    tracker.labels[slot] = { name = event.authority }
  elseif event_type == EventType.Spawn or event_type == EventType.Spawn_Failed then
    local lane = begin(route, event.authority, true)
    if event_type == EventType.Spawn_Failed then lane.outcome, lane.gone = Phase.Failed, true end
    note(slot, route, lane)
  else
    local lane = lanes[route.key] or begin(route, nil, false)
    local breach = lane.channel:event(sender, event)
    local is_ending = event_type == EventType.Close or event_type == EventType.Exit
    if is_ending and route.recorder ~= codec.Recorder.Tcp then finish(lane, sender, event) end
    note(slot, route, lane, breach, is_ending)
  end
end

return tracker
