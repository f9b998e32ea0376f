-- Packets of link type 252: one record each, with its channel and sender in tags.
-- Mirrors capture/tags.py and capture/bare_frames.py.

local use = ...
local T, codec, tracker = use("tables"), use("codec"), use("tracker")
local info, tree = use("info"), use("tree")
local Sender, EventType, Recorder = codec.Sender, codec.EventType, codec.Recorder

local tagged = {}

local NO_ADDRESS = "0.0.0.0"
local OPENING_EVENTS = { [EventType.Spawn] = true, [EventType.Spawn_Failed] = true, [EventType.Running] = true }
local senders, by_authority, latest

function tagged.reset()
  senders, by_authority = {}, {}
  latest = { key = "", origin = "", recorder = Recorder.Unknown }
end

-- For a record with no addresses. A new authority opens a channel, unless its frame carries on the latest one.
local function route_by_authority(name, opens, sender, sequence)
  if not name then return latest end
  if not by_authority[name] and (opens or latest.key == "" or sequence ~= (latest[sender] or 0) + 1) then
    by_authority[name] = { key = name, origin = "", recorder = Recorder.Unknown }
  end
  latest = by_authority[name] or latest
  latest[sender] = sequence
  return latest
end

-- The recorder that an address names; nil unless it stands for a coordinator's process.
local function recorder_of(address)
  local recorder = (tonumber(address:match("^(%d+)%.")) or 0) - T.ORIGIN_PREFIX
  return recorder >= 0 and (T.NAMES.Recorder[recorder] and recorder or Recorder.Unknown) or nil
end

local function address_text(address)
  local shown = tostring(address)
  return (shown == "" or shown == "NONE") and NO_ADDRESS or shown
end

-- The sender, and the route unless the tags name none. `frame_data` is nil for an event.
local function read_tags(pinfo, frame_data)
  local origin, image, sender = address_text(pinfo.src), address_text(pinfo.dst), pinfo.p2p_dir
  if sender ~= Sender.Coordinator and sender ~= Sender.Agent then
    local is_to_origin = recorder_of(image) and not recorder_of(origin)
    sender = frame_data and codec.sender_of(frame_data) or is_to_origin and Sender.Agent or Sender.Coordinator
  end
  if sender == Sender.Agent then origin, image = image, origin end
  local key, recorder = origin .. " " .. image, recorder_of(origin)
  if not (recorder or recorder_of(image)) then -- between real addresses, only ports tell connections apart
    local near, far = pinfo.src_port, pinfo.dst_port
    if origin == NO_ADDRESS and image == NO_ADDRESS and near + far == 0 then return sender, nil end
    key = key .. " " .. (sender == Sender.Agent and far .. " " .. near or near .. " " .. far)
  end
  return sender, { key = key, origin = origin, recorder = recorder or Recorder.Unknown }
end

local function set_columns(pinfo, protocol, line, source, destination)
  -- Wireshark would fill these two columns from the addresses. Its flow graph has copies of its own.
  local columns, none = pinfo.cols, pinfo.dl_src
  pinfo.src, pinfo.dst = none, none
  columns.protocol, columns.info, columns.src, columns.dst = protocol, line, source, destination
end

local function dissect_event(tvb, pinfo, root, data, sender, route)
  local slot, event = pinfo.number, codec.event(data)
  if not senders[slot] then
    if not sender then sender, route = read_tags(pinfo) end
    local name = OPENING_EVENTS[data:byte(2) or 0] and codec.name_in_event(data)
    tracker.event(slot, route or route_by_authority(name, true, sender, 0), sender, event)
    senders[slot] = sender
  end
  sender = senders[slot]
  set_columns(pinfo, T.PROTOCOL_COLUMNS[2], info.of_event(slot, event), info.peers(slot, sender, event))
  tree.event(root, tvb, #data, slot, sender, event)
end

-- What is left of a snapped record must not pass for a short frame that a peer sent.
local function dissect_snapped(pinfo, root, lost, frame_data)
  local hole = codec.encode_hole(lost, T.SNAPPED)
  dissect_event(ByteArray.new(hole, true):tvb("Flyology hole"), pinfo, root, hole, read_tags(pinfo, frame_data))
end

function tagged.dissect_frame(tvb, pinfo, root)
  local data, size = tvb:raw(), tvb:reported_len()
  if #data < size then return dissect_snapped(pinfo, root, size, data) end
  local slot, frame = pinfo.number, codec.frame(data)
  if not senders[slot] then
    local sender, route = read_tags(pinfo, data)
    local sequence = frame.sequence_low
    route = route or route_by_authority(frame.name, tracker.opens_channel(frame), sender, sequence)
    tracker.frame(slot, pinfo.rel_ts, route, sender, frame)
    senders[slot] = sender
  end
  local sender = senders[slot]
  set_columns(pinfo, T.PROTOCOL_COLUMNS[1], info.of_frame(slot, frame), info.peers(slot, sender))
  tree.frame(root, tvb, 0, slot, sender, frame)
end

function tagged.dissect_event(tvb, pinfo, root)
  local data = tvb:raw()
  if #data < tvb:reported_len() then return dissect_snapped(pinfo, root, 0) end
  dissect_event(tvb, pinfo, root, data)
end

return tagged
