-- Follow every channel, and note for each record its phase, its request and its finding.
-- Mirrors tracker.py, moves.py and lanes.py in analysis/dissection.

local use = ...
local T, codec, text, Channel = use("tables"), use("codec"), use("text"), use("channel")
local Kind, Sender, State, Phase, EventType =
  codec.Kind, codec.Sender, codec.State, codec.Phase, codec.EventType
local COMPLETED, ROLLBACK, NONE = Phase.Completed, Phase.Rollback_Required, {}
local POSITIONS, HELLO, AGENT = T.POSITIONS, Kind.Hello, Sender.Agent

local NO_IDS = { coordinator = "0", candidate = "0" }
local DONE, UNKNOWN_RECORDER = T.DONE, codec.Recorder.Unknown
-- Remembered after both their exit and their close; or, where no recorder tells of those, after their last
-- frame. Wireshark slows down as Lua's heap grows.
local ENDED_LANES = 64

local tracker = {}
local lanes, serving, ended, begun_count, ended_count

function tracker.reset()
  lanes, serving, ended, begun_count, ended_count = {}, {}, {}, 0, 0
  tracker.by_authority = {} -- what tagged.lua knows of each channel that has no addresses
end

local function label_of(number, name)
  local ids = name and text.authorities[name] or NO_IDS
  return text.label(number, ids.coordinator, ids.candidate)
end

local function begin(key, recorder, name, spawned)
  begun_count = begun_count + 1
  local channel, label = Channel.new(recorder, name), label_of(begun_count, name)
  lanes[key] = { key = key, channel = channel, name = name, label = label, spawned = spawned }
  return lanes[key]
end

local function state_of(lane) return POSITIONS[lane.channel.positions[1]].state end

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
  local phase = lane.channel:phase()
  if by_itself and phase and not (lane.gone or lane.outcome or T.DONE[position.state] or T.TERMINAL[phase]) then
    lane.outcome = T.PHASE_AFTER_FAILURE[phase]
  end
  lane.gone = true
end

local function retire(lane)
  if lane.retired then return end
  ended_count = ended_count % ENDED_LANES + 1
  local oldest = ended[ended_count]
  if oldest and lanes[oldest.key] == oldest then
    lanes[oldest.key], tracker.by_authority[oldest.key] = nil, nil
  end
  ended[ended_count], lane.retired = lane, true
end

local function note_ending(lane, sender, event)
  lane.exited = lane.exited or event.type == EventType.Exit
  lane.closed = lane.closed or (event.type == EventType.Close and sender == Sender.Coordinator)
  if lane.exited and lane.closed then retire(lane) end
end

local function complete(note, origin, lane, breach, is_ending)
  local channel = lane.channel
  local phase = channel:phase()
  if phase == Phase.Draining_Previous and not is_ending then
    if lane.promoted then
      move_after_promotion(lane)
    else
      local coordinator = origin .. channel.name:sub(1, 8)
      serving[coordinator] = promote(lane, serving[coordinator])
    end
  end
  if lane.name ~= channel.name then
    lane.name, lane.label = channel.name, label_of(lane.label.channel, channel.name)
  end
  note.label, note.phase = lane.label, lane.outcome or phase
  if breach and channel:is_news(breach) then note.breach = breach end
  return note
end

local function note_of_reply(number, time, lane, kind)
  local answers, latest, earlier = T.ANSWERS[kind] or NONE, lane.latest, lane.earlier
  local request = latest and answers[latest.kind] and latest or earlier and answers[earlier.kind] and earlier
  if not request or (kind == Kind.Failure_Message and T.IDLE[state_of(lane)]) then
    return { sender = AGENT }
  end
  request.response = request.response or number
  if request.late_responses then request.late_responses[request.number] = request.response end
  return { sender = AGENT, request = request.number, wait = time - request.time, label = false, phase = false }
end

function tracker.opens_channel(frame)
  return frame.kind == Kind.Hello and frame.sequence_low == 1 and frame.sequence_high == 0
end

-- `false` only reserves room in a note, which spares Lua growing it.
--
-- These give a record's note: its `sender` and `label`, and any `phase`, `breach`, `response`, `request` and
-- `wait`. `key` stands for the channel, and `origin` for its coordinator.

function tracker.frame(number, time, frame, sender, key, origin, recorder)
  local lane, kind = lanes[key], frame.kind
  local hello = kind == HELLO and sender ~= AGENT and tracker.opens_channel(frame) and frame.name or nil
  if not lane or (hello and is_replaced_by_hello(lane, hello)) then
    lane = begin(key, recorder, hello, false)
  end
  local note
  if kind and sender == AGENT then
    note = note_of_reply(number, time, lane, kind)
  else
    note = { sender = sender, number = number, time = time, kind = kind, label = false, phase = false }
    if kind then
      lane.earlier, lane.latest = lane.latest, note
    end
  end
  local breach = lane.channel:frame(sender, frame)
  if recorder == UNKNOWN_RECORDER and DONE[state_of(lane)] then retire(lane) end
  return complete(note, origin, lane, breach)
end

function tracker.event(event, sender, key, origin, recorder)
  local note, event_type = { sender = sender, label = false, phase = false }, event and event.type
  if event_type == EventType.Call or event_type == EventType.Return then
    note.label = label_of(0, event.authority)
    return note
  elseif event_type == EventType.Spawn or event_type == EventType.Spawn_Failed then
    local lane = begin(key, recorder, event.authority, true)
    if event_type == EventType.Spawn_Failed then
      lane.outcome, lane.gone = Phase.Failed, true
    end
    return complete(note, origin, lane)
  end
  local lane = lanes[key] or begin(key, recorder, nil, false)
  local breach = lane.channel:event(sender, event)
  local is_ending = event_type == EventType.Close or event_type == EventType.Exit
  if is_ending and recorder ~= codec.Recorder.Tcp then
    finish(lane, sender, event)
    note_ending(lane, sender, event)
  end
  return complete(note, origin, lane, breach, is_ending)
end

return tracker
