-- Flyology over TCP: recognise a connection, and cut each direction into frames.
-- Mirrors protocol/stream.py and capture/tcp/lane.py.
--
-- The bytes of an unfinished frame are kept here, not handed back to Wireshark's desegmentation, which would
-- hide where a segment is missing: a hole in the capture must not be blamed on a peer.

local use = ...
local T, codec, tracker = use("tables"), use("codec"), use("tracker")
local info, tree = use("info"), use("tree")
local MAGIC, HEADER_LENGTH, TCP = T.MAGIC, T.HEADER.size, codec.Recorder.Tcp

local tcp = {}

local MAXIMUM_FRAME = HEADER_LENGTH + T.MAXIMUM_PAYLOAD
local WINDOW, WRAP = 0x100000, 0x100000000
local LOST, JOINED = "TCP segments are not in the capture", "the capture starts inside a frame"

local stream_field, length_field = Field.new("tcp.stream"), Field.new("tcp.len")
local seq_field, ack_field = Field.new("tcp.seq_raw"), Field.new("tcp.ack_raw")

local connections, probes, segments

-- Followed `again`, each segment still has its earlier pieces, whose requests know their replies.
function tcp.reset(again)
  connections, probes, segments = {}, {}, again and segments or {}
  tcp.lacked_numbers = false
end

local function innermost(field)
  local found = { field() }
  return found[1] and found[#found].value
end

-- How far `seq` lies after `origin`, across the wrap.
local function distance(seq, origin) return (seq - origin + 0x80000000) % WRAP - 0x80000000 end

local function ends_of(pinfo)
  return tostring(pinfo.src) .. " " .. pinfo.src_port, tostring(pinfo.dst) .. " " .. pinfo.dst_port
end

-- A side has its `pending` bytes and its `next` TCP sequence number. While it does not know where a frame
-- starts, it counts the bytes that it has `skipped`.
local function connection_of(pinfo, stream)
  local near, far = ends_of(pinfo)
  local connection = connections[near .. " " .. far]
  if not connection or connection.stream ~= stream then
    local side = { pending = probes[near .. " " .. far] or "", skipped = 0, address = tostring(pinfo.src) }
    local peer = { pending = "", skipped = 0, address = tostring(pinfo.dst) }
    connection = { stream = stream, key = near < far and near .. " " .. far or far .. " " .. near }
    connection[near], connection[far], probes[near .. " " .. far] = side, peer, nil
    connections[near .. " " .. far], connections[far .. " " .. near] = connection, connection
  end
  return connection, connection[near], connection[far]
end

local function lose_place(side, missed)
  side.hole = side.hole or not side.is_in_hole and { length = missed + #side.pending, reason = LOST }
  side.pending, side.skipped, side.is_in_hole = "", 0, true
end

-- The part of a segment's bytes that is new. TCP's numbers also show what is missing, in either direction.
local function new_bytes(data, side, peer, missing)
  local seq, ack, length = innermost(seq_field), innermost(ack_field), innermost(length_field)
  local unseen = peer.next and distance(ack, peer.next) or 0
  if not peer.next then peer.next = ack ~= 0 and ack or nil end
  if unseen > 1 and unseen <= WINDOW then -- one may be a FIN
    lose_place(peer, unseen)
    peer.next = ack
  end
  local ahead = side.next and distance(seq, side.next) or 0
  if #data + missing ~= length and ahead < 0 then ahead = 0 end -- Wireshark has trimmed or joined segments
  if ahead > 0 then lose_place(side, ahead) end
  side.next = ((side.next or seq) + math.max(ahead + #data + missing, 0)) % WRAP
  return data:sub(math.max(1 - ahead, 1))
end

-- Without TCP's numbers, only the magic shows a loss. That is enough to pair requests with their replies.
local function guess_at_loss(data, side)
  local start = data:sub(1, #MAGIC)
  if side.pending == "" and start ~= MAGIC:sub(1, #start) or side.pending ~= "" and start == MAGIC then
    lose_place(side, 0)
  end
  return data
end

local function find_header(side, data)
  local at = 1
  if side.skipped > 0 or not (data:sub(1, #MAGIC) == MAGIC or codec.resembles_header(data)) then
    at = data:find(MAGIC, 1, true)
    while at and not codec.resembles_header(data:sub(at, at + HEADER_LENGTH)) do
      at = data:find(MAGIC, at + 1, true)
    end
  end
  if not at then
    side.pending = data:sub(1 - HEADER_LENGTH)
    side.skipped = side.skipped + #data - #side.pending
    return nil
  end
  local skipped = side.skipped + at - 1
  if skipped > 0 and not side.is_in_hole then side.hole = { length = skipped, reason = JOINED } end
  side.skipped, side.is_in_hole = nil, false
  return at
end

-- Bytes that are no frame run to the next magic, and never stop short of a whole header.
local function piece_length(data, at)
  local header = data:sub(at, at + HEADER_LENGTH - 1)
  local declared = codec.declared_length(header)
  if header:sub(1, #MAGIC) == MAGIC and declared <= MAXIMUM_FRAME then return declared end
  local junk = data:sub(at, at + MAXIMUM_FRAME - 1)
  return (junk:find(MAGIC, HEADER_LENGTH + 1, true) or #junk + 1) - 1
end

-- Each piece that these bytes complete, with its offset in the segment: negative if it began earlier.
local function cut(side, new, segment_size)
  local data, pieces, at = side.pending .. new, {}, 1
  if side.skipped then at = find_header(side, data) end
  if not at then return pieces end
  while #data - at + 1 >= HEADER_LENGTH do
    local last = at + piece_length(data, at) - 1
    if last > #data then break end
    pieces[#pieces + 1] = { data = data:sub(at, last), offset = at - 1 - #data + segment_size }
    at = last + 1
  end
  side.pending = data:sub(at)
  return pieces
end

-- The first frame tells who is the coordinator.
local function settle(connection, side, peer, data)
  side.sender = codec.sender_of(data)
  peer.sender = 1 - side.sender
  connection.origin = (side.sender == codec.Sender.Coordinator and side or peer).address
end

local function follow(tvb, pinfo)
  local data, stream = tvb:raw(), innermost(stream_field)
  local missing = tvb:reported_len() - #data
  local connection, side, peer = connection_of(pinfo, stream)
  tcp.lacked_numbers = not stream
  local pieces =
    cut(side, stream and new_bytes(data, side, peer, missing) or guess_at_loss(data, side), #data)
  if pieces[1] and not connection.origin then settle(connection, side, peer, pieces[1].data) end
  local number, key, origin = pinfo.number, connection.key, connection.origin
  for _, each in ipairs(origin and { peer, side } or {}) do
    if each.hole then
      each.hole.type = codec.EventType.Hole
      local breach = tracker.event(each.hole, each.sender, key, origin, TCP).breach
      pieces.hole, each.hole = pieces.hole or breach, nil
    end
  end
  for index, piece in ipairs(pieces) do
    piece.note = tracker.frame(number, pinfo.rel_ts, codec.frame(piece.data), side.sender, key, origin, TCP)
    local before = segments[number] and segments[number][index]
    if before then piece.note.response = before.note.response end
  end
  if missing > 0 then lose_place(side, missing) end
  return pieces
end

-- `is_new`: the packet has not been followed yet.
function tcp.dissect(tvb, pinfo, root, is_new)
  local pieces = is_new and follow(tvb, pinfo) or segments[pinfo.number] or {}
  segments[pinfo.number] = pieces
  local lines = {}
  for index, piece in ipairs(pieces) do
    local frame, bytes, offset = codec.frame(piece.data), tvb, piece.offset
    if offset < 0 then
      bytes, offset = ByteArray.new(piece.data, true):tvb("Reassembled Flyology frame"), 0
    end
    tree.frame(root, bytes, offset, piece.note, frame)
    lines[index] = info.of_frame(piece.note, frame)
  end
  if pieces.hole then tree.expert(root, pieces.hole) end
  pinfo.cols.protocol = T.PROTOCOL_COLUMNS[1]
  pinfo.cols.info = lines[1] and table.concat(lines, ", ") or "[Part of a frame]"
end

-- This sees every unclaimed segment of every capture, so the usual answer is quick.
function tcp.is_flyology(tvb, pinfo, is_new)
  local data = tvb:raw(0, math.min(tvb:len(), HEADER_LENGTH))
  if data:sub(1, #MAGIC) == MAGIC or codec.resembles_header(data) then return true end
  if not is_new or (not next(probes) and data ~= MAGIC:sub(1, #data)) then return false end
  -- The magic itself may be split.
  local key = table.concat({ ends_of(pinfo) }, " ")
  local joined = (probes[key] or "") .. data
  if joined:sub(1, #MAGIC) == MAGIC then return true end
  probes[key] = joined == MAGIC:sub(1, #joined) and joined or nil
  return false
end

return tcp
