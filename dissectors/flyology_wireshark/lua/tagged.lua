-- Packets of link type 252: one record each, with its channel and sender in tags.
-- Mirrors capture/tags.py and capture/bare_frames.py.

local use = ...
local T, codec, tracker = use("tables"), use("codec"), use("tracker")
local Notes, info, tree = use("notes"), use("info"), use("tree")
local Sender, EventType, Recorder = codec.Sender, codec.EventType, codec.Recorder

local tagged = {}

local COORDINATOR, AGENT = Sender.Coordinator, Sender.Agent
local NO_ADDRESS = { [""] = true, NONE = true, ["0.0.0.0"] = true }
local OPENING_EVENTS =
  { [EventType.Spawn] = true, [EventType.Spawn_Failed] = true, [EventType.Running] = true }
local notes, notes_before, latest, has_columns

-- Followed `again`, requests still know their replies.
function tagged.reset(again)
  notes_before, notes = again and notes, Notes.new()
  latest = { key = "" }
  has_columns, tagged.drops_notes = nil, false
end

-- With no addresses, a new authority opens a channel, unless its frame carries on the latest one.
local function channel_by_authority(name, opens, sender, sequence)
  if name then
    local by_authority = tracker.by_authority
    if not by_authority[name] and (opens or latest.key == "" or sequence ~= (latest[sender] or 0) + 1) then
      by_authority[name] = { key = name }
    end
    latest = by_authority[name] or latest
    latest[sender] = sequence
  end
  return latest.key, "", Recorder.Unknown
end

local recorders = {}

-- The recorder that an address names; nil unless it stands for a coordinator's process.
local function recorder_of(address)
  if not recorders[address] then
    local recorder = (tonumber(address:match("^(%d+)%.")) or 0) - T.ORIGIN_PREFIX
    recorders[address] = recorder >= 0 and (T.NAMES.Recorder[recorder] and recorder or Recorder.Unknown)
      or nil
  end
  return recorders[address]
end

-- The sender; then the key, origin and recorder, unless the tags name no channel. Events have no `frame_data`.
local function read_tags(pinfo, frame_data)
  local origin, image, sender = tostring(pinfo.src), tostring(pinfo.dst), pinfo.p2p_dir
  if sender ~= COORDINATOR and sender ~= AGENT then
    sender = frame_data and codec.sender_of(frame_data)
      or recorder_of(image) and not recorder_of(origin) and AGENT
      or COORDINATOR
  end
  if sender == AGENT then
    origin, image = image, origin
  end
  if NO_ADDRESS[origin] and NO_ADDRESS[image] and pinfo.src_port + pinfo.dst_port == 0 then return sender end
  local key, recorder = origin .. " " .. image, recorder_of(origin)
  if not (recorder or recorder_of(image)) then -- between real addresses, only ports tell connections apart
    local near, far = pinfo.src_port, pinfo.dst_port
    key = key .. " " .. (sender == AGENT and far .. " " .. near or near .. " " .. far)
  end
  return sender, key, origin, recorder or Recorder.Unknown
end

-- The first packet shows how tshark was run. Printing trees in one pass, it never comes back for a note; and
-- where it prints no columns, it gives a column's name as its text.
local function learn_output(pinfo, root)
  local is_printing_once = root.visible and not pinfo.visited and not gui_enabled()
  tagged.drops_notes = is_printing_once
  has_columns = not (is_printing_once and tostring(pinfo.cols.info) == "(info)")
end

local function keep(number, note, pinfo, root)
  if has_columns == nil then learn_output(pinfo, root) end
  return tagged.drops_notes and note or notes:put(number, note)
end

local function set_columns(pinfo, protocol, line, source, destination)
  -- Wireshark would fill two of them from the addresses. Its flow graph has copies of its own.
  local columns, none = pinfo.cols, pinfo.dl_src
  pinfo.src, pinfo.dst = none, none
  columns.protocol, columns.info, columns.src, columns.dst = protocol, line, source, destination
end

local function dissect_event(tvb, pinfo, root, is_new, data, frame_data)
  local number, event = pinfo.number, codec.event(data)
  local note = not is_new and notes:get(number)
  if not note then
    local sender, key, origin, recorder = read_tags(pinfo, frame_data)
    if not key then
      local name = OPENING_EVENTS[data:byte(2) or 0] and codec.name_in_event(data)
      key, origin, recorder = channel_by_authority(name, true, sender, 0)
    end
    note = keep(number, tracker.event(event, sender, key, origin, recorder), pinfo, root)
  end
  if has_columns then
    set_columns(pinfo, T.PROTOCOL_COLUMNS[2], info.of_event(note, event), info.peers(note, event))
  end
  tree.event(root, tvb, #data, note, event)
end

-- What is left of a snapped record must not pass for a short frame that a peer sent.
local function dissect_snapped(pinfo, root, is_new, lost, frame_data)
  local hole = codec.encode_hole(lost, T.SNAPPED)
  dissect_event(ByteArray.new(hole, true):tvb("Flyology hole"), pinfo, root, is_new, hole, frame_data)
end

function tagged.dissect_frame(tvb, pinfo, root, is_new)
  local data, size = tvb:raw(), tvb:reported_len()
  if #data < size then return dissect_snapped(pinfo, root, is_new, size, data) end
  local number, frame = pinfo.number, codec.frame(data)
  local note = not is_new and notes:get(number)
  if not note then
    local sender, key, origin, recorder = read_tags(pinfo, data)
    if not key then
      local opens = tracker.opens_channel(frame)
      key, origin, recorder = channel_by_authority(frame.name, opens, sender, frame.sequence_low)
    end
    note =
      keep(number, tracker.frame(number, pinfo.rel_ts, frame, sender, key, origin, recorder), pinfo, root)
    if notes_before then note.response = (notes_before:get(number) or note).response end
  end
  if has_columns then
    set_columns(pinfo, T.PROTOCOL_COLUMNS[1], info.of_frame(note, frame), info.peers(note))
  end
  tree.frame(root, tvb, 0, note, frame)
end

function tagged.dissect_event(tvb, pinfo, root, is_new)
  local data = tvb:raw()
  if #data < tvb:reported_len() then return dissect_snapped(pinfo, root, is_new, 0) end
  dissect_event(tvb, pinfo, root, is_new, data)
end

return tagged
